"""Float32 weights in oneDNN's blocked layout, for a CPU without the C kernels."""

import bisect

import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.kernels.formats import Planes
from diffulex.kernels.matrix import Layout, Matrix, frozen

_SMALLEST_PACKED = 2**17
"""Elements. A call into oneDNN costs about 20 microseconds more than F.linear, which a smaller matrix can't repay."""
_ROW_COUNTS = (*range(1, 16), *range(16, 32, 4), *range(32, 128, 8), *range(128, 256, 16), *range(256, 769, 64))
"""oneDNN compiles and keeps about 0.6 MB of code for each shape that it meets, so rows are padded to one of these."""


def packed(weight: Tensor) -> Tensor:
    """The weight in oneDNN's blocked layout where that multiplies faster, and otherwise as it is.

    BLAS repacks a plain weight on every call, which for a few rows costs as much as the product.
    """
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32) if _gains(weight) and not weight.is_mkldnn else weight


def _gains(weight: Tensor) -> bool:
    worthwhile = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_PACKED
    available = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    return worthwhile and available and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear for x of [rows, inputs] and a weight that may be packed."""
    if not weight.is_mkldnn:
        return F.linear(x, weight, bias)
    rows = x.shape[0]
    if rows > _ROW_COUNTS[-1]:
        return F.linear(x, weight.to_dense(), bias)  # BLAS gains more on this many rows than unpacking costs.
    if rows == 0:
        return x.new_empty(0, weight.shape[0])
    if padding := _ROW_COUNTS[bisect.bisect_left(_ROW_COUNTS, rows)] - rows:
        return product(F.pad(x, (0, 0, 0, padding)), weight, bias)[:rows]
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class Blocked(Layout):
    """One opaque plane for each expert. It can only be unpacked whole, so it suits no embedding."""

    @staticmethod
    def suits(matrix: Matrix) -> bool:
        values = matrix.planes["values"]
        return not matrix.is_table and _gains(values if matrix.experts is None else values[0])

    def adopt(self, matrix: Matrix) -> Planes:
        values = matrix.planes["values"]
        each = [(None, values)] if matrix.experts is None else enumerate(values)
        return {_name(expert): packed(weight) for expert, weight in each}

    def get(self, matrix: Matrix, rows: slice | Tensor, expert: int | None) -> Planes:
        return {"values": matrix.planes[_name(expert)].to_dense()[rows]}

    def put(self, matrix: Matrix, start: int, planes: Planes, expert: int | None) -> None:
        weight = matrix.planes[_name(expert)].to_dense()
        weight[start : start + len(planes["values"])] = planes["values"]
        matrix.planes[_name(expert)] = frozen(packed(weight))  # No graph holds an address on a CPU.

    def product(self, matrix: Matrix, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        return product(x, matrix.planes[_name(expert)], bias)


def _name(expert: int | None) -> str:
    return f"blocks_{expert or 0}"
