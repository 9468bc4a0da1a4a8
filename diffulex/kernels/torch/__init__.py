"""The ops in PyTorch: what runs anywhere, and the twins that the Triton and C kernels are held to.

On a CPU a small op costs more to call than to compute, so these use as few as they can, and work in place.
"""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffulex.kernels.batch import Batch
from diffulex.kernels.formats import Format
from diffulex.kernels.linear import Activation, Experts, Mixer, Routing
from diffulex.kernels.matrix import Layout, Matrix, Product
from diffulex.kernels.ops import Attention, Ops
from diffulex.kernels.pool import Pool
from diffulex.kernels.torch import sampler, shipped
from diffulex.kernels.torch.attention import TorchAttention, inverse_rms
from diffulex.kernels.torch.routing import route

_EXPERT_ELEMENTS = 2**23
"""The most that the experts' inputs or outputs hold at once."""


class TorchOps(Ops):
    name = "torch"
    capturable = False

    def pack(self, model: nn.Module) -> None:
        """`F.linear` takes the plain layout."""

    def products(self, matrix: Matrix, rows: int, dtype: torch.dtype) -> dict[str, Product]:
        if type(matrix.layout) is not Layout:
            return {}
        others = {"transposed": _transposed} if matrix.is_plain(dtype) else {}
        return {"linear": plain_product, **others, **shipped.products(matrix, rows, dtype, _rounded, has_fp8=False)}

    def mixers(self, experts: Experts, picks: int, dtype: torch.dtype) -> dict[str, Mixer]:
        if not (shipped.can_group(experts, dtype) and experts.down.planes["values"].is_cpu):
            return {}
        return {"one by one": self.experts, "grouped_mm": functools.partial(shipped.grouped_mm, self.act_mul)}

    def norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        normed = x * inverse_rms(x, eps)
        normed = normed if x.dtype == torch.float32 else normed.to(x.dtype)
        return normed if weight is None else normed.mul_(weight)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return self.norm(x.add_(residual), weight, eps), x

    def act_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")).mul_(up)

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None, gains: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return route(logits, routing, bias, gains)

    def experts(
        self, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor, shared: tuple[Matrix, Matrix] | None = None
    ) -> Tensor:
        if shared is not None:
            inner = self.act_mul(shared[0].product(x), experts.activation)
            return self.experts(x, experts, chosen, weights) + shared[1].product(inner)
        (rows, hidden), picks = x.shape, chosen.shape[1]
        if not rows:
            return torch.empty_like(x)
        if rows > (most := max(1, _EXPERT_ELEMENTS // (picks * hidden))):
            parts = zip(x.split(most), chosen.split(most), weights.split(most), strict=True)
            return torch.cat([self.experts(part, experts, *routing) for part, *routing in parts])
        by_expert, order = chosen.flatten().sort(stable=True)
        used, counts = by_expert.unique_consecutive(return_counts=True)
        outputs = self._grouped_mlp(x, order // picks, experts, used, counts).float()
        # A bag for each token gathers, weighs and sums its outputs in one pass.
        bags = order.argsort().view(rows, picks)
        return F.embedding_bag(bags, outputs, mode="sum", per_sample_weights=weights.float()).to(x.dtype)

    def _grouped_mlp(self, x: Tensor, sources: Tensor, experts: Experts, used: Tensor, counts: Tensor) -> Tensor:
        """x[sources], of which the first counts[0] rows go through expert used[0], and so on."""
        sizes, each = counts.tolist(), used.tolist()

        def grouped(rows: Tensor, matrix: Matrix) -> Tensor:
            return torch.cat([matrix.product(part, None, e) for part, e in zip(rows.split(sizes), each, strict=True)])

        inner = grouped(x.index_select(0, sources), experts.gate_up)
        return grouped(self.act_mul(inner, experts.activation), experts.down)

    def attention(self, batch: Batch, pool: Pool) -> Attention:
        return TorchAttention(batch, pool)

    def sample(self, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
        return sampler.sample(logits, num_tokens, settings, best)


def plain_product(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    return Layout().product(matrix, x, bias, None)


def _transposed(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """With few rows, some BLAS libraries are faster with the weights on the left."""
    out = (matrix.planes["values"] @ x.T).T.contiguous()
    return out if bias is None else out.add_(bias)


def _rounded(matrix: Matrix, x: Tensor) -> tuple[Tensor, Tensor]:
    planes = Format(matrix.format.kind).encode(x)
    return planes["values"], planes["scales"]
