"""The mixture-of-experts layer, and its routers. A router gives each token's experts and their float32 weights."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffulex.kernels.linear import Experts
from diffulex.models.architecture import BlockRouting, ExpertsSpec, GroupedRouting, ScaledRouting, SoftmaxRouting
from diffulex.models.parts import GATED, MLP, Build, gated_parts
from diffulex.models.reader import Submatrix


class SoftmaxRouter(nn.Module):
    def __init__(self, build: Build, path: str, spec: ExpertsSpec, normalize: bool) -> None:
        super().__init__()
        self.per_token = spec.per_token
        self.normalize = normalize
        # A router is small, and a rounding that changes its choice changes much, so it is not quantised.
        self.proj = build.weights.linear(
            Submatrix(path, (spec.count, build.architecture.hidden_size)), dtype=build.weights.dtype
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weights, chosen = self.proj(x).softmax(-1, dtype=torch.float32).topk(self.per_token)
        return chosen, weights / weights.sum(-1, keepdim=True) if self.normalize else weights


class ScaledRouter(SoftmaxRouter):
    def __init__(self, build: Build, path: str, spec: ExpertsSpec) -> None:
        super().__init__(build, f"{path}.proj", spec, normalize=True)
        hidden = build.architecture.hidden_size
        self.ops = build.ops
        self.eps = build.architecture.norm_eps
        self.gain = hidden**-0.5
        self.input_scale = build.weights.vector(f"{path}.scale", hidden)
        self.expert_scale = build.weights.vector(f"{path}.per_expert_scale", spec.count, torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        chosen, weights = super().forward(self.ops.norm(x, self.input_scale, self.eps) * self.gain)
        return chosen, weights * self.expert_scale[chosen]


class SigmoidRouter(nn.Module):
    def __init__(self, build: Build, path: str, spec: ExpertsSpec, routing: GroupedRouting | BlockRouting) -> None:
        super().__init__()
        self.per_token = spec.per_token
        self.routing = routing
        self.proj = build.weights.linear(
            Submatrix(path, (spec.count, build.architecture.hidden_size)), dtype=torch.float32
        )
        self.expert_bias = build.weights.vector(f"{path}.expert_bias", spec.count, torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.proj(x.float()).sigmoid()
        biased, routing = scores + self.expert_bias, self.routing
        allowed = (
            _of_best_groups(biased, routing) if isinstance(routing, GroupedRouting) else _of_block(biased, routing)
        )
        chosen = allowed.topk(self.per_token).indices
        weights = scores.gather(1, chosen)
        if self.per_token > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * self.routing.scale


def _of_best_groups(scores: Tensor, routing: GroupedRouting) -> Tensor:
    grouped = scores.unflatten(1, (routing.groups, -1))
    return (grouped + _barrier(grouped.topk(2).values.sum(-1), routing.kept_groups)[..., None]).flatten(1)


def _of_block(scores: Tensor, routing: BlockRouting) -> Tensor:
    """Every span holds whole blocks, so the batch's rows fall into them. A graph's padding forms blocks of its own."""
    rows, count = scores.shape
    blocks = F.pad(scores, (0, 0, 0, -rows % routing.block_size), value=-torch.inf).view(-1, routing.block_size, count)
    return (blocks + _barrier(blocks.amax(1), min(routing.capacity, count))[:, None]).flatten(0, 1)[:rows]


def _barrier(scores: Tensor, kept: int) -> Tensor:
    """Rules out all but each row's best when it is added. A biased score can be negative, so zeroing would not."""
    return torch.full_like(scores, -torch.inf).scatter_(1, scores.topk(kept).indices, 0.0)


class MixtureOfExperts(nn.Module):
    """Each rank holds some of every expert's width, and gives a partial output for its caller to sum."""

    def __init__(self, build: Build, prefix: str, spec: ExpertsSpec) -> None:
        super().__init__()
        names = build.architecture.names
        self.ops = build.ops
        self.router = _router(build, f"{prefix}.{names.router}", spec)
        self.experts = _experts(build, prefix, spec)
        self.shared = MLP(build, f"{prefix}.{names.shared_expert}", spec.shared_width) if spec.shared_width else None

    def forward(self, x: Tensor, route_by: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
        """With `rows`, all rows are routed but only those are computed."""
        chosen, weights = self.router(x if route_by is None else route_by)
        if rows is not None:
            x, chosen, weights = x[rows], chosen[rows], weights[rows]
        routed = self.ops.experts(x, self.experts, chosen, weights)
        return routed if self.shared is None else routed + self.shared(x)


def _router(build: Build, path: str, spec: ExpertsSpec) -> nn.Module:
    match spec.routing:
        case SoftmaxRouting():
            return SoftmaxRouter(build, path, spec, spec.routing.normalize)
        case GroupedRouting() | BlockRouting():
            return SigmoidRouter(build, path, spec, spec.routing)
        case ScaledRouting():
            return ScaledRouter(build, path, spec)


def _experts(build: Build, prefix: str, spec: ExpertsSpec) -> Experts:
    names = build.architecture.names
    path, fused = f"{prefix}.{names.experts}", [f"{prefix}.{name}" for name in names.fused_experts or ()]
    stacks = fused if fused and fused[1] in build.weights else [f"{path}.gate_up_proj", f"{path}.down_proj"]
    if stacks[1] in build.weights:
        parts = [_stacked_parts(build, path, stacks, spec, expert) for expert in range(spec.count)]
    else:
        parts = [gated_parts(build, f"{path}.{expert}", GATED, spec.width) for expert in range(spec.count)]
    gate_up, down = build.weights.stack([each[:2] for each in parts]), build.weights.stack([each[2:] for each in parts])
    return Experts(gate_up, down, build.architecture.activation)


def _stacked_parts(
    build: Build, path: str, stacks: list[str], spec: ExpertsSpec, expert: int
) -> tuple[Submatrix, Submatrix, Submatrix]:
    """For a checkpoint that has all experts in one tensor, with gate and up either together or apart."""
    gate, up, down = (replace(part, stack=(expert, spec.count)) for part in gated_parts(build, path, GATED, spec.width))
    if gate.path not in build.weights:
        (width, hidden), span = gate.shape, gate.index[0]
        gate = replace(gate, path=stacks[0], shape=(2 * width, hidden))
        up = replace(gate, kept_rows=slice(width + span.start, width + span.stop))
    return gate, up, replace(down, path=stacks[1])
