"""The layout of weights for products.c, and the calls into it.

A row is read as 32-bit words, whatever they hold, and a panel is [words, height]: word k of each of its rows, side by
side. That is what FMA, bfloat16, VNNI and AMX instructions all want. Scales and zero points lie in the same way.
"""

import ctypes

import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.kernels.cpu.library import KINDS, Library, check_memory, longs, pointers, type_of
from diffulex.kernels.formats import Planes
from diffulex.kernels.matrix import Matrix, Tiled

_PLANES = ("values", "scales", "zeros", "divisors")
_HUGE_PAGE, _MADV_COLLAPSE = 2**21, 25


class Panels(Tiled):
    """The layout of one matrix."""

    def __init__(self, library: Library, matrix: Matrix) -> None:
        self.height = library.width
        self._library = library
        format, inputs = matrix.format, matrix.inputs
        self._plain = format.planes(inputs)
        length, dtype = self._plain["values"]
        # AMX takes 64 bytes of a row at a time. 32 bytes of 4-bit weights expand to a multiple of that.
        self._padding = -length % (64 // dtype.itemsize // format.per_byte)
        groups, scale_dtype = self._plain.get("scales", (1, torch.float32))
        scale_kind = "fp8" if scale_dtype == torch.uint8 else str(scale_dtype).removeprefix("torch.")
        may_round = format.rounds_inputs and format.kind == "int8" and groups == 1 and not format.zero_points
        depth = (length + self._padding) * dtype.itemsize // 4
        kinds = KINDS.index(format.kind), KINDS.index(scale_kind)
        self._sizes = longs(*kinds, inputs, matrix.outputs, depth, groups, may_round)

    @staticmethod
    def suits(matrix: Matrix) -> bool:
        """Whether products.c has the format. Every word must lie within one group."""
        format = matrix.format
        is_known = format.kind != "float16" and not format.eight_bit_inputs
        return is_known and (format.group or 0) % (4 * format.per_byte) == 0

    def adopt(self, matrix: Matrix) -> Planes:
        planes = super().adopt(matrix)
        use_huge_pages(planes["values"])
        return planes

    def arrange(self, matrix: Matrix, planes: Planes) -> Planes:
        values = F.pad(planes["values"], (0, self._padding))
        words = values.contiguous().view(torch.int32).mT.clone(memory_format=torch.contiguous_format)
        return {name: plane.mT for name, plane in planes.items()} | {"values": words.view(values.dtype)}

    def restore(self, matrix: Matrix, tiles: Planes) -> Planes:
        return self._rows({name: plane.mT for name, plane in _in_words(tiles).items()})

    def get(self, matrix: Matrix, rows: slice | Tensor, expert: int | None) -> Planes:
        if isinstance(rows, slice) or expert is not None:
            return super().get(matrix, rows, expert)
        # Each step looks up embeddings, which mustn't cost it whole panels.
        panels, lanes = rows // self.height, rows % self.height
        return self._rows({name: plane[panels, :, lanes] for name, plane in _in_words(matrix.planes).items()})

    def record(self, matrix: Matrix, bias: Tensor | None) -> bytes:
        """A `Matrix` of kernels.h."""
        return self._sizes + pointers(*map(matrix.planes.get, _PLANES), bias)

    def product(self, matrix: Matrix, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        rows = x.shape[0]
        if expert is None:
            return self._run("linear", matrix, x, bias, rows, rows)
        used, bounds = torch.tensor([expert], device="cpu"), torch.tensor([0, rows], device="cpu")
        return self._run("grouped", matrix, x, bias, rows, None, used, bounds, 1)

    def grouped(self, matrix: Matrix, x: Tensor, sources: Tensor | None, used: Tensor, bounds: Tensor) -> Tensor:
        """Rows bounds[g] to bounds[g + 1] of x[sources], or of x, times the matrix of expert used[g]."""
        rows = len(x if sources is None else sources)
        return self._run("grouped", matrix, x, None, rows, sources, used, bounds, len(used))

    def _run(
        self, name: str, matrix: Matrix, x: Tensor, bias: Tensor | None, rows: int, *more: Tensor | int | None
    ) -> Tensor:
        if x.shape[1] != matrix.inputs:
            raise ValueError(f"The rows have {x.shape[1]} features, and the weight takes {matrix.inputs}.")
        out = x.new_empty(rows, matrix.outputs)
        check_memory(self._library.call(name, out, x.contiguous(), type_of(x, bias), self.record(matrix, bias), *more))
        return out

    def _rows(self, planes: Planes) -> Planes:
        length, dtype = self._plain["values"]
        return planes | {"values": planes["values"].contiguous().view(dtype)[..., :length]}


def _in_words(planes: Planes) -> Planes:
    return planes | {"values": planes["values"].view(torch.int32)}


def use_huge_pages(weights: Tensor) -> None:
    """Weights stream faster from them. Linux before 6.1 declines, as it does when it has none, and nothing changes."""
    start = weights.data_ptr() // _HUGE_PAGE * _HUGE_PAGE
    length = weights.data_ptr() + weights.nbytes - start
    if weights.nbytes >= _HUGE_PAGE // 8:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_COLLAPSE)
