"""The mixture-of-experts layer, and its routers. A router gives each token's experts and their float32 weights."""

import torch
from torch import Tensor, nn

from diffulex.kernels.linear import Experts, frozen
from diffulex.models.architecture import ExpertsSpec, GroupedRouting, ScaledRouting, SoftmaxRouting
from diffulex.models.blocks import GATED, MLP, Build, gated_parts
from diffulex.models.weights import Submatrix


class SoftmaxRouter(nn.Module):
    def __init__(self, build: Build, path: str, spec: ExpertsSpec, normalize: bool) -> None:
        super().__init__()
        self.per_token = spec.per_token
        self.normalize = normalize
        self.proj = build.weights.linear(Submatrix(path, (spec.count, build.architecture.hidden_size)))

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


class GroupedRouter(nn.Module):
    def __init__(self, build: Build, path: str, spec: ExpertsSpec, routing: GroupedRouting) -> None:
        super().__init__()
        self.per_token = spec.per_token
        self.routing = routing
        self.proj = build.weights.linear(
            Submatrix(path, (spec.count, build.architecture.hidden_size)), dtype=torch.float32
        )
        self.expert_bias = build.weights.vector(f"{path}.expert_bias", spec.count, torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.proj(x.float()).sigmoid()
        grouped = (scores + self.expert_bias).unflatten(1, (self.routing.groups, -1))
        group_scores = grouped.topk(2).values.sum(-1)
        kept = group_scores.topk(self.routing.kept_groups).indices
        # A biased score can be negative, so zeroing the other groups would not rule them out.
        barrier = torch.full_like(group_scores, -torch.inf).scatter_(1, kept, 0.0)
        chosen = (grouped + barrier[..., None]).flatten(1).topk(self.per_token).indices
        weights = scores.gather(1, chosen)
        if self.per_token > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * self.routing.scale


class MixtureOfExperts(nn.Module):
    """Each rank holds some of every expert's width, and gives a partial output for its caller to sum."""

    def __init__(self, build: Build, prefix: str, spec: ExpertsSpec) -> None:
        super().__init__()
        names = build.architecture.names
        self.ops = build.ops
        self.router = _router(build, f"{prefix}.{names.router}", spec)
        self.experts = _experts(build, f"{prefix}.{names.experts}", spec)
        self.shared = MLP(build, f"{prefix}.{names.shared_expert}", spec.shared_width) if spec.shared_width else None

    def forward(self, x: Tensor, route_by: Tensor | None = None) -> Tensor:
        chosen, weights = self.router(x if route_by is None else route_by)
        routed = self.ops.experts(x, self.experts, chosen, weights)
        return routed if self.shared is None else routed + self.shared(x)


def _router(build: Build, path: str, spec: ExpertsSpec) -> nn.Module:
    match spec.routing:
        case SoftmaxRouting():
            return SoftmaxRouter(build, path, spec, spec.routing.normalize)
        case GroupedRouting():
            return GroupedRouter(build, path, spec, spec.routing)
        case ScaledRouting():
            return ScaledRouter(build, path, spec)


def _experts(build: Build, path: str, spec: ExpertsSpec) -> Experts:
    hidden, span = build.architecture.hidden_size, build.weights.shard.span(spec.width)
    width = span.stop - span.start
    gate_up, down = build.weights.empty(spec.count, 2 * width, hidden), build.weights.empty(spec.count, hidden, width)
    stacks = (gate_up[:, :width], gate_up[:, width:], down)
    if f"{path}.down_proj" in build.weights:
        _read_stacked(build, path, spec, *stacks)
    else:
        for expert in range(spec.count):
            for part, stack in zip(gated_parts(build, f"{path}.{expert}", GATED, spec.width), stacks, strict=True):
                # The grouped product has no low-rank path, so an adapter on an expert is always merged.
                build.weights.merged(part, stack[expert])
    with torch.device("meta"):
        experts = Experts(spec.count, hidden, width, build.architecture.activation)
    experts.gate_up, experts.down = frozen(gate_up), frozen(down)
    return experts


def _read_stacked(build: Build, path: str, spec: ExpertsSpec, gate: Tensor, up: Tensor, down: Tensor) -> None:
    """Read a checkpoint that has all experts in one tensor, with gate and up either together or apart."""
    weights, count, width, hidden = build.weights, spec.count, spec.width, build.architecture.hidden_size
    every, span = slice(0, count), weights.shard.span(width)
    if f"{path}.gate_proj" in weights:
        for name, out in (("gate_proj", gate), ("up_proj", up)):
            weights.copy(f"{path}.{name}", (count, width, hidden), (every, span), out)
    else:
        for rows, out in ((span, gate), (slice(width + span.start, width + span.stop), up)):
            weights.copy(f"{path}.gate_up_proj", (count, 2 * width, hidden), (every, rows), out)
    weights.copy(f"{path}.down_proj", (count, hidden, width), (every, slice(0, hidden), span), down)
