"""The mixture-of-experts layer, and its routers. A router gives each token's experts and their float32 weights."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from diffulex.kernels.linear import Experts, Routing
from diffulex.kernels.matrix import Matrix
from diffulex.models.adapters import LoRALinear
from diffulex.models.architecture import BlockRouting, ExpertsSpec, GroupedRouting, ScaledRouting, SoftmaxRouting
from diffulex.models.parts import GATED, MLP, Build, gated_parts
from diffulex.models.reader import Submatrix
from diffulex.models.watch import are_stock, is_hooked_everywhere


class SoftmaxRouter(nn.Module):
    def __init__(self, build: Build, path: str, spec: ExpertsSpec, normalize: bool) -> None:
        super().__init__()
        self.ops = build.ops
        self.routing = Routing(spec.per_token, normalize=normalize)
        # A router is small, and a rounding that changes its choice changes much, so it is not quantised.
        self.proj = build.weights.linear(
            Submatrix(path, (spec.count, build.architecture.hidden_size)), dtype=build.weights.dtype
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.route(self.proj(x), self.routing)


class ScaledRouter(SoftmaxRouter):
    def __init__(self, build: Build, path: str, spec: ExpertsSpec) -> None:
        super().__init__(build, f"{path}.proj", spec, normalize=True)
        hidden = build.architecture.hidden_size
        self.eps = build.architecture.norm_eps
        self.gain = hidden**-0.5
        self.input_scale = build.weights.vector(f"{path}.scale", hidden)
        self.expert_scale = build.weights.vector(f"{path}.per_expert_scale", spec.count, torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.proj(self.ops.norm(x, self.input_scale, self.eps) * self.gain)
        return self.ops.route(logits, self.routing, gains=self.expert_scale)


class SigmoidRouter(nn.Module):
    def __init__(self, build: Build, path: str, spec: ExpertsSpec, routing: GroupedRouting | BlockRouting) -> None:
        super().__init__()
        self.ops = build.ops
        plain = Routing(spec.per_token, sigmoid=True, normalize=spec.per_token > 1, scale=routing.scale)
        if isinstance(routing, GroupedRouting):
            self.routing = plain._replace(groups=(routing.groups, routing.kept_groups))
        else:  # Every span holds whole blocks, so the batch's rows fall into them. A graph's padding forms its own.
            self.routing = plain._replace(blocks=(routing.block_size, min(routing.capacity, spec.count)))
        self.proj = build.weights.linear(
            Submatrix(path, (spec.count, build.architecture.hidden_size)), dtype=torch.float32
        )
        self.expert_bias = build.weights.vector(f"{path}.expert_bias", spec.count, torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.ops.product_in_float32(x, self.proj.weight) if _is_bare(self.proj) else self.proj(x.float())
        return self.ops.route(logits, self.routing, self.expert_bias)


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
        along, tuned = self.shared_as_expert(), self.experts.chosen
        mix = tuned.at(len(x)) if tuned and len(x) else self.ops.experts
        routed = mix(x, self.experts, chosen, weights, along)
        return routed if along or self.shared is None else routed + self.shared(x)

    def shared_as_expert(self) -> tuple[Matrix, Matrix] | None:
        """The shared expert's matrices, if it can run with the others and nobody could tell from its modules."""
        if self.shared is None or not are_stock([self.shared], [MLP]):
            return None
        gate_up, down = self.shared.gate_up_proj, self.shared.down_proj
        can = _is_bare(gate_up) and _is_bare(down) and self.experts.are_like(gate_up.weight, down.weight)
        return (gate_up.weight, down.weight) if can else None


def _is_bare(linear: LoRALinear) -> bool:
    """Whether calling it does no more than multiply by its matrix."""
    return (
        are_stock([linear], [LoRALinear]) and not (is_hooked_everywhere() or linear.is_adapted) and linear.bias is None
    )


def _router(build: Build, path: str, spec: ExpertsSpec) -> SoftmaxRouter | SigmoidRouter:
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
