"""The two kinds of decoder layer.

Both take and give a pair (x, residual) whose sum is the residual stream, so that the next norm can do the addition.
A residual of None counts as zero.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from diffulex.models.architecture import BlockRouting, SandwichSpec
from diffulex.models.moe import MixtureOfExperts
from diffulex.models.parts import MLP, AddNorm, Build, Pass, RMSNorm, SelfAttention


class Layer(nn.Module):
    """Pre-norm attention, then a pre-norm MLP or mixture of experts."""

    def __init__(self, build: Build, index: int) -> None:
        super().__init__()
        spec, names = build.architecture.layers[index], build.architecture.names
        prefix = f"{names.layers}.{index}"
        self.shard = build.weights.shard
        self.routes_by_block = spec.experts is not None and isinstance(spec.experts.routing, BlockRouting)
        self.attention_norm = AddNorm(build, f"{prefix}.{names.attention_norm}")
        self.attention = SelfAttention(build, index)
        self.mlp_norm = AddNorm(build, f"{prefix}.{names.mlp_norm}")
        self.mlp = (
            MixtureOfExperts(build, prefix, spec.experts)
            if spec.experts
            else MLP(build, prefix, spec.mlp_width, names.mlp)
        )

    def forward(self, x: Tensor, residual: Tensor | None, step: Pass) -> tuple[Tensor, Tensor | None]:
        x, stream = self.attention_norm(x, residual)
        if self.routes_by_block and step.rows is not None:  # the rows that are dropped still have a say in the routing
            x, stream = self.mlp_norm(self.attention(x, replace(step, rows=None)), stream)
            return self.shard.sum(self.mlp(x, rows=step.rows)), step.keep(stream)
        x, stream = self.mlp_norm(self.attention(x, step), step.keep(stream))
        return self.shard.sum(self.mlp(x)), stream


class SandwichLayer(nn.Module):
    """Norms before and after each branch, an MLP beside the experts, and an output scale that depends on the row."""

    def __init__(self, build: Build, index: int, sandwich: SandwichSpec) -> None:
        super().__init__()
        spec, names = build.architecture.layers[index], build.architecture.names
        assert spec.experts is not None
        prefix = f"{names.layers}.{index}"
        self.shard = build.weights.shard
        self.attention_norm = AddNorm(build, f"{prefix}.{names.attention_norm}")
        self.attention = SelfAttention(build, index)
        self.attention_out_norm = RMSNorm(build, f"{prefix}.post_attention_layernorm")
        self.mlp_norm = AddNorm(build, f"{prefix}.{names.mlp_norm}")
        self.mlp = MLP(build, prefix, spec.mlp_width, names.mlp)
        self.mlp_out_norm = RMSNorm(build, f"{prefix}.post_feedforward_layernorm_1")
        self.moe_norm = RMSNorm(build, f"{prefix}.pre_feedforward_layernorm_2")
        self.moe = MixtureOfExperts(build, prefix, spec.experts)
        self.moe_out_norm = RMSNorm(build, f"{prefix}.post_feedforward_layernorm_2")
        self.out_norm = RMSNorm(build, f"{prefix}.post_feedforward_layernorm")
        self.soft_scale = build.weights.vector(f"{prefix}.layer_scalar", 1)
        self.context_scale = build.weights.vector(f"{sandwich.context_layers}.{index}.layer_scalar", 1)

    def forward(self, x: Tensor, residual: Tensor | None, step: Pass) -> tuple[Tensor, Tensor | None]:
        x, stream = self.attention_norm(x, residual)
        x, stream = self.mlp_norm(self.attention_out_norm(self.attention(x, step)), step.keep(stream))
        dense = self.mlp_out_norm(self.shard.sum(self.mlp(x)))
        sparse = self.moe_out_norm(self.shard.sum(self.moe(self.moe_norm(stream), stream)))
        scale: Tensor = self.context_scale
        if step.is_soft is not None:
            scale = torch.where(step.keep(step.is_soft)[:, None], self.soft_scale, scale)
        return (stream + self.out_norm(dense + sparse)) * scale, None


class SelfConditioning(nn.Module):
    """Gives the input of a soft row from its token's embedding and the previous step's expected embedding."""

    def __init__(self, build: Build, sandwich: SandwichSpec) -> None:
        super().__init__()
        self.shard = build.weights.shard
        self.norm = RMSNorm(build, f"{sandwich.conditioning}.pre_norm")
        self.mlp = MLP(build, sandwich.conditioning, sandwich.conditioning_width)
        self.out_norm = RMSNorm(build, None)

    def forward(self, embedded: Tensor, signal: Tensor) -> Tensor:
        return self.out_norm(embedded + self.shard.sum(self.mlp(self.norm(signal))))
