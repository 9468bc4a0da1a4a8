"""The ops in Triton.

Every launch is shaped by tensor shapes alone, never by their contents, so a CUDA graph can record it. Offsets that
grow with the batch or the pool are int64. Sizes that change from step to step are not specialised on, so that they
cause no compilation. Each launch asks for fused multiply-adds, since Triton's default differs between versions.
"""

import torch
from torch import Tensor, nn

from diffulex.kernels.batch import Batch
from diffulex.kernels.gpu import pointwise, sampler, tiles
from diffulex.kernels.gpu.attention import TritonAttention
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.gpu.experts import grouped_mlp
from diffulex.kernels.gpu.products import CodedLayout
from diffulex.kernels.gpu.routing import route
from diffulex.kernels.linear import Activation, Experts, Routing, multiplied
from diffulex.kernels.matrix import Matrix
from diffulex.kernels.ops import Attention, Ops
from diffulex.kernels.pool import Pool


class TritonOps(Ops):
    name = "triton"
    capturable = True

    def __init__(self, card: Card) -> None:
        self.card = card

    def pack(self, model: nn.Module) -> None:
        for matrix in multiplied(model):
            matrix.lay_out(CodedLayout(self.card, matrix.planes["values"].device))

    def norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return pointwise.add_norm(x, None, weight, eps)[0]

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return pointwise.add_norm(x, residual, weight, eps)

    def act_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return pointwise.act_mul(gate_up, activation)

    def product_in_float32(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix.layout, CodedLayout) and len(x) <= tiles.WIDENED_ROWS:
            return matrix.layout.multiply(matrix, x, None, torch.float32)
        return super().product_in_float32(x, matrix)

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None, gains: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return route(logits, routing, bias, gains)

    def experts(
        self, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor, shared: tuple[Matrix, Matrix] | None = None
    ) -> Tensor:
        return grouped_mlp(x, experts, chosen, weights, shared, self.card)

    def attention(self, batch: Batch, pool: Pool) -> Attention:
        return TritonAttention(batch, pool, self.card)

    def sample(self, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
        return sampler.sample(logits, num_tokens, settings, best)
