"""The ops in Triton.

Every launch is shaped by tensor shapes alone, never by their contents, so a CUDA graph can record it. Offsets that
grow with the batch or the pool are int64. Sizes that change from step to step are not specialised on, so that they
cause no compilation. Each launch asks for fused multiply-adds, since Triton's default differs between versions.
"""

from functools import partial

import torch
from torch import Tensor, nn

from diffulex.kernels.batch import Batch
from diffulex.kernels.gpu import pointwise, sampler, tiles, varlen
from diffulex.kernels.gpu.attention import TritonAttention
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.gpu.experts import grouped_mlp
from diffulex.kernels.gpu.products import CodedLayout, rows_for
from diffulex.kernels.gpu.routing import route
from diffulex.kernels.linear import Activation, Experts, Mixer, Routing, multiplied
from diffulex.kernels.matrix import Matrix, Product
from diffulex.kernels.ops import UNRECORDED_ROWS, Attender, Attention, Ops
from diffulex.kernels.pool import Pool
from diffulex.kernels.torch import plain_product, shipped


class TritonOps(Ops):
    name = "triton"
    capturable = True

    def __init__(self, card: Card) -> None:
        self.card = card

    def pack(self, model: nn.Module) -> None:
        for matrix in multiplied(model):
            matrix.lay_out(CodedLayout(self.card, matrix.planes["values"].device))

    def products(self, matrix: Matrix, rows: int, dtype: torch.dtype) -> dict[str, Product]:
        if matrix.format.kind == "float32" or (matrix.format.is_float and dtype == torch.float32):
            return {}  # A router's has a kernel of its own, and without tensor cores ours is no rival to cuBLAS.
        own = tiles.product_candidates(self.card, matrix, rows, dtype)
        ours: dict[str, Product] = {f"our tile {tuple(tile)}": partial(_tiled_product, tile) for tile in own}
        if matrix.is_plain(dtype):
            return {"cuBLAS": plain_product} | (ours if rows <= 32 else {})
        if self.card.capability < 80:
            return ours
        rounded = partial(rows_for, card=self.card, tile=own[0])
        return ours | shipped.products(matrix, rows, dtype, rounded, self.card.has_fp8)

    def mixers(self, experts: Experts, picks: int, dtype: torch.dtype) -> dict[str, Mixer]:
        changes = tiles.EXPERT_CHANGES.items()
        found: dict[str, Mixer] = {name: partial(grouped_mlp, card=self.card, change=each) for name, each in changes}
        # On other cards and dtypes, it reads the experts' bounds on the host.
        if self.card.capability in (90, 100) and dtype == torch.bfloat16 and shipped.can_group(experts, dtype):
            found["grouped_mm"] = partial(shipped.grouped_mm, self.act_mul)
        return found

    def attenders(self, pool: Pool, rows: int) -> dict[str, Attender]:
        changes = tiles.ATTENTION_CHANGES.items()
        if rows <= UNRECORDED_ROWS:
            return {name: partial(TritonAttention, card=self.card, change=each) for name, each in changes}
        found: dict[str, Attender] = {"our tile": partial(TritonAttention, card=self.card)}
        if varlen.suits(pool, self.card):
            found["varlen_attn"] = partial(varlen.VarlenAttention, card=self.card)
        return found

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
        if self.chosen_attention:
            return self.chosen_attention.at(len(batch.ids))(batch, pool)
        return TritonAttention(batch, pool, self.card)

    def sample(self, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
        return sampler.sample(logits, num_tokens, settings, best)


def _tiled_product(tile: tiles.ProductTile, matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    assert isinstance(matrix.layout, CodedLayout)
    return matrix.layout.multiply(matrix, x, bias, x.dtype, tile)
