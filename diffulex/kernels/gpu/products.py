"""Products with a matrix in any `Format`. A tile of weights is decoded in registers, and rounded to the rows' dtype."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.matrix import Layout, Matrix


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Moved into float16's fields, the bits mean 1/256 of the value. sm_80 has no instruction for this."""
    bits = ((codes & 128) << 8) | ((codes & 127) << 7)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def weight_tile(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, n]: the weights from input `first` on of the matrix's [1, n] `rows`, and 0 outside it."""
    depth = first + tl.arange(0, DEPTH)[:, None]
    inside = (depth < INPUTS) & live
    if KIND == "int4" or KIND == "fp4":
        pairs = first // 2 + tl.arange(0, DEPTH // 2)[:, None]
        both = tl.load(values_ptr + rows * (INPUTS // 2) + pairs, (pairs < INPUTS // 2) & live, 0).to(tl.int32)
        codes = tl.reshape(tl.permute(tl.join(both & 15, both >> 4), 0, 2, 1), DEPTH, rows.shape[1])
    else:
        codes = tl.load(values_ptr + rows * INPUTS + depth, inside, 0)
    if scales_ptr is None:
        tile = codes
    else:
        if GROUP == INPUTS or GROUP % DEPTH == 0:
            groups, held = rows * (INPUTS // GROUP) + first // GROUP, live
        else:
            groups, held = rows * (INPUTS // GROUP) + depth // GROUP, inside
        scales = tl.load(scales_ptr + groups, held, 0)
        if KIND == "fp4":
            steps = tl.div_rn(_from_e4m3(scales.to(tl.int32)), tl.load(divisors_ptr + rows, live, 1.0))
            bits = (_from_e4m3(((codes & 8) << 4) | ((codes & 7) << 2)) * 64 * steps).to(tl.int32, bitcast=True)
            tile = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)  # as bfloat16
        elif KIND == "fp8":
            tile = _from_e4m3(codes.to(tl.int32)) * scales.to(tl.float32)
        elif zeros_ptr is None:
            tile = (codes.to(tl.float32) - (8 if KIND == "int4" else 0)) * scales.to(tl.float32)
        else:
            tile = (codes.to(tl.float32) - tl.load(zeros_ptr + groups, held, 0).to(tl.float32)) * scales.to(tl.float32)
    return tile


def arguments_of(matrix: Matrix) -> dict[str, Any]:
    """What a kernel needs of a plain matrix for `weight_tile`."""
    planes = {f"{name}_ptr": matrix.planes.get(name) for name in ("values", "scales", "zeros", "divisors")}
    return {
        **planes,
        "INPUTS": matrix.inputs,
        "KIND": matrix.format.kind,
        "GROUP": matrix.format.group or matrix.inputs,
    }


@triton.jit(do_not_specialize=["count"])
def _product(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Rows vary fastest, so that programs which run together read the same weights.
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = columns < OUTPUTS
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)[None, :]
        x = tl.load(x_ptr + rows * INPUTS + depth, (rows < count) & (depth < INPUTS), 0.0)
        tile = weight_tile(
            values_ptr, scales_ptr, zeros_ptr, divisors_ptr, columns, live, first, INPUTS, KIND, GROUP, DEPTH
        )
        total = tl.dot(x, tile.to(x.dtype), total, input_precision="ieee")
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, live, 0.0).to(tl.float32)
    tl.store(out_ptr + rows * OUTPUTS + columns, total.to(out_ptr.dtype.element_ty), (rows < count) & live)


class CodedLayout(Layout):
    """The plain layout. cuBLAS takes a matrix in the rows' own dtype, and the kernel above any other."""

    def product(self, matrix: Matrix, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        if matrix.is_plain(x.dtype) or expert is not None:
            return super().product(matrix, x, bias, expert)
        count, inputs = x.shape
        if inputs != matrix.inputs:
            raise ValueError(f"The rows have {inputs} features, and the weight takes {matrix.inputs}.")
        out = x.new_empty(count, matrix.outputs)
        # Few rows are bound by reading the weights, which narrow tiles spread over more multiprocessors.
        rows, columns = (32, 32) if count <= 64 or x.dtype == torch.float32 else (128, 64)
        if count:
            _product[(triton.cdiv(count, rows), triton.cdiv(matrix.outputs, columns))](
                x.contiguous(),
                bias,
                out,
                count,
                **arguments_of(matrix),
                OUTPUTS=matrix.outputs,
                ROWS=rows,
                COLUMNS=columns,
                DEPTH=128 // x.dtype.itemsize,
                num_stages=4,
                enable_fp_fusion=True,
            )
        return out
