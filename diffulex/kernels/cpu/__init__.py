"""The ops in C, for float32 on a CPU. What they don't replace is PyTorch's."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffulex.kernels.batch import Batch
from diffulex.kernels.cpu import sampler
from diffulex.kernels.cpu.attention import CAttention
from diffulex.kernels.cpu.library import TARGETS, Library
from diffulex.kernels.formats import Planes
from diffulex.kernels.linear import Activation, Experts, multiplied
from diffulex.kernels.matrix import Matrix, Tiled
from diffulex.kernels.ops import Attention
from diffulex.kernels.pool import AttentionShape, Pool
from diffulex.kernels.selfcheck import Comparison, Heads, Mixture
from diffulex.kernels.torch import TorchOps

_GELU = math.sqrt(8 / math.pi)
_SIGMOID_OF = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU, 0.044715 * _GELU)}


class _Panels(Tiled):
    def __init__(self, ops: "COps", height: int) -> None:
        self._ops = ops
        self.height = height

    def arrange(self, matrix: Matrix, planes: Planes) -> Planes:
        return {"values": planes["values"].mT}

    restore = arrange

    def product(self, matrix: Matrix, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        panels = matrix.planes["values"]
        return self._ops.product(x, panels if expert is None else panels[expert], bias, outputs=matrix.outputs)


class COps(TorchOps):
    name = "c"

    def __init__(self, library: Library) -> None:
        self._library = library

    def pack(self, model: nn.Module) -> None:
        for matrix in multiplied(model):
            if matrix.format.kind == "float32":
                matrix.lay_out(_Panels(self, self._library.width))

    def panels(self, weight: Tensor) -> Tensor:
        """[..., outputs, inputs] as [..., panels, inputs, width]."""
        (*stack, outputs, inputs), width = weight.shape, self._library.width
        whole, rest = divmod(outputs, width)
        panels = weight.new_empty(*stack, whole + bool(rest), inputs, width)
        panels[..., :whole, :, :] = weight[..., : whole * width, :].unflatten(-2, (whole, width)).mT
        if rest:
            panels[..., whole, :, :] = F.pad(weight[..., whole * width :, :].mT, (0, width - rest))
        return panels

    def product(self, x: Tensor, panels: Tensor, bias: Tensor | None = None, *, outputs: int) -> Tensor:
        rows, inputs = x.shape
        if inputs != panels.shape[1]:
            raise ValueError(f"The rows have {inputs} features, and the weight takes {panels.shape[1]}.")
        out = x.new_empty(rows, outputs)
        self._library.call("linear", out, x.contiguous(), panels, bias, rows, inputs, outputs)
        return out

    def grouped(
        self, x: Tensor, sources: Tensor | None, panels: Tensor, used: Tensor, bounds: Tensor, outputs: int
    ) -> Tensor:
        """Rows bounds[g] to bounds[g + 1] of x[sources], or of x, times the matrix panels[used[g]]."""
        out = x.new_empty(len(x if sources is None else sources), outputs)
        self._library.call(
            "grouped", out, x.contiguous(), sources, panels, used, bounds, len(used), x.shape[1], outputs
        )
        return out

    def norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return self._add_norm(x, None, weight, eps)[0]

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, residual.contiguous(), weight, eps)

    def act_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, both = gate_up.shape
        out = gate_up.new_empty(rows, both // 2)
        self._library.call("act_mul", out, gate_up.contiguous(), rows, both // 2, *_SIGMOID_OF[activation])
        return out

    def attention(self, batch: Batch, pool: Pool) -> Attention:
        return super().attention(batch, pool) if pool.scales else CAttention(batch, pool, self._library)

    def sample(self, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
        return sampler.sample(self._library, logits, num_tokens, settings, best)

    def _add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        x, width = x.contiguous(), x.shape[-1]
        out = torch.empty_like(x)
        self._library.call("add_norm", out, x, residual, weight, x.numel() // width, width, float(eps))
        return out, x

    def _grouped_mlp(self, x: Tensor, sources: Tensor, experts: Experts, used: Tensor, counts: Tensor) -> Tensor:
        if not all(isinstance(matrix.layout, _Panels) for matrix in multiplied(experts)):
            return super()._grouped_mlp(x, sources, experts, used, counts)
        ups, downs = experts.gate_up.planes["values"], experts.down.planes["values"]
        bounds = F.pad(counts.cumsum(0), (1, 0))
        gate_up = self.grouped(x, sources, ups, used, bounds, 2 * experts.width)
        return self.grouped(self.act_mul(gate_up, experts.activation), None, downs, used, bounds, x.shape[1])


@functools.cache
def native_ops() -> COps:
    """The kernels for this CPU, once they have agreed with their twins."""
    ops = COps(Library(*TARGETS[torch.backends.cpu.get_cpu_capability()]))
    heads = Heads(AttentionShape(heads=6, kv_heads=2, head_dim=32, scale=0.2))
    with torch.device("cpu") as cpu:
        comparison = Comparison(ops, cpu, torch.float32)
        comparison.linear(13, 72, 40)
        comparison.model([heads], [Mixture(4, 2, 24, "silu")], 72, 8, 16)
    return ops
