"""The ops in C, for float32 and bfloat16 on a CPU. What they don't replace is PyTorch's."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffulex.kernels.batch import Batch
from diffulex.kernels.cpu import sampler
from diffulex.kernels.cpu.attention import CAttention, layer_record
from diffulex.kernels.cpu.library import SIGMOID_OF, Library, best_library, type_of
from diffulex.kernels.cpu.panels import Panels
from diffulex.kernels.formats import Format
from diffulex.kernels.linear import Activation, Experts, Routing, multiplied
from diffulex.kernels.ops import Attention, DenseLayer
from diffulex.kernels.pool import AttentionShape, Pool
from diffulex.kernels.selfcheck import Comparison, Heads, Mixture
from diffulex.kernels.torch import TorchOps


class COps(TorchOps):
    name = "c"
    fuses = True

    def __init__(self, library: Library) -> None:
        self._library = library
        self.target = library.target

    def pack(self, model: nn.Module) -> None:
        for matrix in filter(Panels.suits, multiplied(model)):
            matrix.lay_out(Panels(self._library, matrix))

    def fuse(self, layer: DenseLayer, dtype: torch.dtype) -> bytes | None:
        return layer_record(layer, dtype)

    def norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return self._add_norm(x, None, weight, eps)[0]

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, residual.contiguous(), weight, eps)

    def act_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, both = gate_up.shape
        out = gate_up.new_empty(rows, both // 2)
        self._library.call("act_mul", out, gate_up.contiguous(), type_of(out), rows, both // 2, *SIGMOID_OF[activation])
        return out

    def attention(self, batch: Batch, pool: Pool) -> Attention:
        return CAttention(batch, pool, self._library)

    def sample(self, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
        return sampler.sample(self._library, logits, num_tokens, settings, best)

    def _add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        x, width = x.contiguous(), x.shape[-1]
        out = torch.empty_like(x)
        self._library.call(
            "add_norm", out, x, residual, weight, type_of(x, residual, weight), x.numel() // width, width, float(eps)
        )
        return out, x

    def _grouped_mlp(self, x: Tensor, sources: Tensor, experts: Experts, used: Tensor, counts: Tensor) -> Tensor:
        up, down = experts.gate_up, experts.down
        if not (isinstance(up.layout, Panels) and isinstance(down.layout, Panels)):
            return super()._grouped_mlp(x, sources, experts, used, counts)
        bounds = F.pad(counts.cumsum(0), (1, 0))
        inner = self.act_mul(up.layout.grouped(up, x, sources, used, bounds), experts.activation)
        return down.layout.grouped(down, inner, None, used, bounds)


@functools.cache
def native_ops(dtype: torch.dtype = torch.float32) -> COps:
    """The kernels for this CPU, once they have agreed with their twins in this dtype."""
    ops = COps(best_library())
    heads = Heads(AttentionShape(heads=6, kv_heads=2, head_dim=32, scale=0.2))
    with torch.device("cpu") as cpu:
        comparison = Comparison(ops, cpu, dtype)
        for format in (None, Format("int8", rounds_inputs=True), Format("fp8"), Format("int4", 8), Format("fp4", 8)):
            comparison.linear(21, 72, 40, format=format)
        comparison.model([heads], [Mixture(4, Routing(2), 24, "silu")], 72, 8, 16)
        comparison.attention(heads.shape, [(20, 23)], 16, kv_dtype="int8")
    return ops
