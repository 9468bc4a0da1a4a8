"""The parts of a layer: norms, attention and the gated MLP."""

from dataclasses import dataclass

from torch import Tensor, nn

from diffulex.kernels import Attention, AttentionShape, HeadNorms, Ops, Rotation
from diffulex.models.architecture import Architecture, AttentionSpec
from diffulex.models.reader import Submatrix, WeightReader

GATED = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Build:
    """What every module is built from."""

    architecture: Architecture
    """The network that is being built."""
    weights: WeightReader
    """Reads the checkpoint: `vector(name, length)` gives a parameter, and `linear(Submatrix(path, shape))` a layer."""
    ops: Ops
    """The kernels, such as `norm` and `act_mul`."""


@dataclass(frozen=True)
class Pass:
    """What one layer needs to know of the forward that it is part of."""

    attention: Attention
    rotation: Rotation
    is_soft: Tensor | None
    rows: Tensor | None = None
    """In the last layer, the only rows whose output anything reads."""
    query_gain: Tensor | None = None

    def keep(self, per_row: Tensor) -> Tensor:
        return per_row if self.rows is None else per_row[self.rows]


class RMSNorm(nn.Module):
    def __init__(self, build: Build, path: str | None) -> None:
        """Without a path it has no weight."""
        super().__init__()
        self.ops = build.ops
        self.eps = build.architecture.norm_eps
        self.weight = build.weights.vector(f"{path}.weight", build.architecture.hidden_size) if path else None

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.norm(x, self.weight, self.eps)


class AddNorm(nn.Module):
    """Adds a branch's output to the residual stream. Gives the norm of the sum, and the sum."""

    def __init__(self, build: Build, path: str) -> None:
        super().__init__()
        self.ops = build.ops
        self.eps = build.architecture.norm_eps
        self.weight = build.weights.vector(f"{path}.weight", build.architecture.hidden_size)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if residual is None:
            return self.ops.norm(x, self.weight, self.eps), x
        return self.ops.add_norm(x, residual, self.weight, self.eps)


class SelfAttention(nn.Module):
    """Each rank holds some of the heads."""

    def __init__(self, build: Build, index: int) -> None:
        super().__init__()
        architecture, weights = build.architecture, build.weights
        spec, names = architecture.layers[index].attention, architecture.names
        prefix = f"{names.layers}.{index}"
        self.index = index
        self.shard = weights.shard
        self.eps = architecture.norm_eps
        self.value_norm = spec.value_norm
        heads, kv_heads = self.shard.heads(spec.heads), self.shard.heads(spec.kv_heads)
        self.shape = AttentionShape(
            heads=heads.stop - heads.start,
            kv_heads=kv_heads.stop - kv_heads.start,
            head_dim=spec.head_dim,
            scale=spec.scale,
            window=spec.window,
        )
        self.qkv_proj = weights.linear(*_qkv_parts(build, spec, prefix), bias=spec.qkv_bias)
        q_norm, k_norm = f"{prefix}.{names.q_norm}.weight", f"{prefix}.{names.k_norm}.weight"
        normed = q_norm in weights if spec.qk_norm is None else spec.qk_norm
        self.q_norm = weights.vector(q_norm, spec.head_dim) if normed else None
        self.k_norm = weights.vector(k_norm, spec.head_dim) if normed else None
        out = Submatrix(
            f"{prefix}.{names.attention_out}",
            (architecture.hidden_size, spec.heads * spec.head_dim),
            kept_columns=_channels(heads, spec.head_dim),
        )
        self.o_proj = weights.linear(out, bias=spec.out_bias)

    def head_norms(self) -> HeadNorms | None:
        q, k = self.q_norm, self.k_norm
        if q is None or k is None:
            return None
        return HeadNorms(eps=self.eps, q_weight=q, k_weight=k, values=self.value_norm)

    def forward(self, x: Tensor, step: Pass) -> Tensor:
        queries = step.attention.write(self.index, self.qkv_proj(x), step.rotation, self.head_norms())
        if step.query_gain is not None:
            queries.mul_(step.query_gain)
        mixed = step.attention.read(self.index, queries, wanted_only=step.rows is not None)
        return self.shard.sum(self.o_proj(mixed))


def _channels(heads: slice, head_dim: int, offset: int = 0) -> slice:
    return slice(offset + heads.start * head_dim, offset + heads.stop * head_dim)


def _qkv_parts(build: Build, spec: AttentionSpec, prefix: str) -> list[Submatrix]:
    shard, hidden, names = build.weights.shard, build.architecture.hidden_size, build.architecture.names.qkv
    counts = [spec.heads, spec.kv_heads] if spec.values_from_keys else [spec.heads, spec.kv_heads, spec.kv_heads]
    parts = []
    for part, count in enumerate(counts):
        if isinstance(names, str):
            name, total, before = names, sum(counts), sum(counts[:part])
        else:
            name, total, before = names[part], count, 0
        rows = _channels(shard.heads(count), spec.head_dim, before * spec.head_dim)
        parts.append(Submatrix(f"{prefix}.{name}", (total * spec.head_dim, hidden), rows))
    return parts


def gated_parts(
    build: Build, prefix: str, names: tuple[str, str, str], width: int
) -> tuple[Submatrix, Submatrix, Submatrix]:
    """This rank's share of the gate, up and down projections."""
    hidden, span = build.architecture.hidden_size, build.weights.shard.span(width)
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return (
        Submatrix(gate, (width, hidden), span),
        Submatrix(up, (width, hidden), span),
        Submatrix(down, (hidden, width), None, span),
    )


class MLP(nn.Module):
    """Each rank holds some of the width, and gives a partial output for its caller to sum."""

    def __init__(self, build: Build, prefix: str, width: int, names: tuple[str, str, str] = GATED) -> None:
        super().__init__()
        gate, up, down = gated_parts(build, prefix, names, width)
        self.ops = build.ops
        self.activation = build.architecture.activation
        self.gate_up_proj = build.weights.linear(gate, up, bias=build.architecture.mlp_bias)
        self.down_proj = build.weights.linear(down, bias=build.architecture.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.act_mul(self.gate_up_proj(x), self.activation))
