"""Products with a matrix in any `Format`.

The weights are the left operand. Hopper's products take that one from registers, where it is decoded, and need 64
rows of it, which a step's activations often lack. A scale is applied as late as it can be, where it costs least.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.gpu import tiles
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.matrix import Layout, Matrix

PLANES = ("values", "scales", "zeros", "divisors")


@triton.jit
def _from_e4m3(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    if HAS_FP8:
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # Moved into float16's fields, the bits mean 1/256 of the value.
        numbers = ((codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256
    return numbers


@triton.jit
def _halves(words: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """[m, n] int32 as [m, 2n] floats of 16 bits. That is how registers hold them, so it takes no instruction."""
    return tl.interleave(words.to(tl.int16), (words >> 16).to(tl.int16)).to(half, bitcast=True)


@triton.jit
def _integers(pairs: tl.tensor, zero: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tensor, float]:
    """Two bytes in each word, less `zero`: as exact floats, and the factor by which those are too small.

    A byte is a subnormal float already, so one multiply-add converts a pair, at many times the rate of a conversion.
    """
    if dtype == tl.bfloat16:
        return _halves(pairs, tl.bfloat16) * 2.0**127 - zero / 64, 64.0
    else:
        return _halves(pairs, tl.float16) * 2.0**15 - zero / 512, 512.0


@triton.jit
def _numbers(
    codes: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, KIND: tl.constexpr, HAS_FP8: tl.constexpr
) -> tuple[tl.tensor, float]:
    """What the scales multiply, as `_integers` gives it. Codes of int8 may come in pairs."""
    if KIND == "fp8":
        numbers, factor = _from_e4m3(codes, HAS_FP8), 1.0
    elif KIND == "fp4":  # Moved into float16's fields, the bits mean 2^-14 of the value.
        pairs = codes.to(tl.int32) * 0x1001
        numbers, factor = _halves((pairs & 0x80008) << 12 | (pairs & 0x70007) << 9, tl.float16) * 16384, 1.0
    elif KIND == "int4":
        pairs = codes.to(tl.int32)
        pairs = (pairs | pairs << 12) & 0xF000F
        if zeros is not None:
            pairs += _spread((128 - zeros.to(tl.int32)) * 0x10001, codes.shape[1])
        numbers, factor = _integers(pairs, 8 if zeros is None else 128, dtype)
    elif codes.dtype == tl.uint16:
        pairs = codes.to(tl.int32)
        numbers, factor = _integers((pairs | pairs << 8) & 0xFF00FF ^ 0x800080, 128, dtype)
    else:
        numbers, factor = codes.to(tl.float32), 1.0
        if zeros is not None:
            numbers -= _spread(zeros.to(tl.float32), codes.shape[1])
    return numbers, factor


@triton.jit
def _spread(by_run: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    HEIGHT: tl.constexpr = by_run.shape[0]
    RUNS: tl.constexpr = by_run.shape[1]
    return tl.reshape(tl.broadcast_to(by_run[:, :, None], HEIGHT, RUNS, DEPTH // RUNS), HEIGHT, DEPTH)


@triton.jit
def _load(rows_ptr: tl.tensor, at: tl.tensor, END: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    return tl.load(rows_ptr + at) if END % STEP == 0 else tl.load(rows_ptr + at, at < END, 0.0)


@triton.jit
def accumulate(
    x_ptr: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[m, n] float32: the matrix's [m, 1] `outputs` times the [1, n] rows at `x_ptr`, over these steps of DEPTH."""
    dtype: tl.constexpr = tl.float32 if KIND == "float32" else x_ptr.dtype.element_ty
    GROUPS: tl.constexpr = INPUTS // GROUP
    if dtype.primitive_bitwidth == 8:
        values_ptr = values_ptr.to(x_ptr.dtype)
    elif KIND == "int8" and INPUTS % 2 == 0 and zeros_ptr is None:
        values_ptr = values_ptr.to(tl.pointer_type(tl.uint16))
    PACKED: tl.constexpr = 2 if KIND == "int4" or KIND == "fp4" or values_ptr.dtype.element_ty == tl.uint16 else 1
    CODES: tl.constexpr = DEPTH // PACKED
    # The longest run of inputs that is sure to lie in one group. If that is a step, scales apply to its sums.
    RUN: tl.constexpr = DEPTH if GROUPS == 1 or GROUP % DEPTH == 0 else GROUP & -GROUP
    LATE: tl.constexpr = scales_ptr is not None and KIND != "fp4" and RUN == DEPTH
    sums: tl.constexpr = tl.int32 if dtype == tl.int8 else tl.float32
    total = tl.zeros([outputs.shape[0], x_ptr.shape[1]], sums if GROUPS == 1 else tl.float32)
    values_ptr += outputs * (INPUTS // PACKED)
    factor = 1.0
    for step in range(start, stop):
        x = _load(x_ptr, step * DEPTH + tl.arange(0, DEPTH)[:, None], INPUTS, DEPTH)
        weights = _load(values_ptr, step * CODES + tl.arange(0, CODES)[None, :], INPUTS // PACKED, CODES)
        runs = step * DEPTH + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        groups = outputs * GROUPS + (runs if INPUTS % DEPTH == 0 else tl.minimum(runs, INPUTS - 1)) // GROUP
        if scales_ptr is not None and dtype.primitive_bitwidth > 8:
            zeros = None if zeros_ptr is None else tl.load(zeros_ptr + groups)
            weights, factor = _numbers(weights, zeros, dtype, KIND, HAS_FP8)
            if KIND == "fp4":
                scales = _from_e4m3(tl.load(scales_ptr + groups), HAS_FP8).to(tl.float32)
                weights = (weights * _spread(tl.div_rn(scales, tl.load(divisors_ptr + outputs)), DEPTH)).to(tl.bfloat16)
            elif not LATE:
                scales = tl.load(scales_ptr + groups)
                wide: tl.constexpr = dtype if scales.dtype == dtype else tl.float32
                weights = weights.to(wide) * _spread((scales.to(tl.float32) * factor).to(wide), DEPTH)
        if LATE and GROUPS > 1:
            part = tl.dot(weights.to(dtype), x.to(dtype), input_precision="ieee", out_dtype=sums)
            total += part.to(tl.float32) * tl.load(scales_ptr + groups).to(tl.float32)
        else:  # Hopper sums fp8 products with few bits, so each step's sum is added in float32.
            total = tl.dot(weights.to(dtype), x.to(dtype), total, "ieee", max_num_imprecise_acc=DEPTH, out_dtype=sums)
    if LATE and GROUPS == 1:
        total = total.to(tl.float32) * tl.load(scales_ptr + outputs).to(tl.float32)
    return total * factor if LATE else total


def arguments_of(matrix: Matrix, card: Card, tile: tiles.ProductTile) -> dict[str, Any]:
    """What a kernel needs for `accumulate`."""
    return {
        **{f"{name}_ptr": matrix.planes.get(name) for name in PLANES},
        "INPUTS": matrix.inputs,
        "KIND": matrix.format.kind,
        "GROUP": matrix.format.group or matrix.inputs,
        "HAS_FP8": card.has_fp8,
        "ROWS": tile.rows,
        "HEIGHT": tile.outputs,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
    }


@triton.jit(do_not_specialize=["count"])
def _product(
    x_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    count: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    dtype = out_ptr.dtype.element_ty
    # Rows vary fastest, so that programs which run together read the same weights.
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    outputs = tl.program_id(1).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    live, at = (rows < count) & (outputs < OUTPUTS), rows * OUTPUTS + outputs
    # A ragged tile repeats its last row, which spares the loop its masks.
    rows, outputs = tl.minimum(rows, count - 1), tl.minimum(outputs, OUTPUTS - 1)
    split, splits, steps = tl.program_id(2), tl.num_programs(2), tl.cdiv(INPUTS, DEPTH)
    total = accumulate(
        x_ptr + rows * INPUTS, outputs, steps * split // splits, steps * (split + 1) // splits,
        values_ptr, scales_ptr, zeros_ptr, divisors_ptr, INPUTS, KIND, GROUP, HAS_FP8, DEPTH,
    )  # fmt: skip
    if parts_ptr is not None:
        # The last program to arrive adds up the parts, always in one order, and leaves the counter at zero.
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        parts_ptr += tile * splits * HEIGHT * ROWS + tl.arange(0, HEIGHT)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(parts_ptr + split * HEIGHT * ROWS, total)
        tl.debug_barrier()  # One thread counts for all.
        if tl.atomic_add(arrivals_ptr + tile, 1, sem="acq_rel", scope="gpu") < splits - 1:
            return
        tl.store(arrivals_ptr + tile, 0)
        total = tl.zeros_like(total)
        for part in range(splits):
            total += tl.load(parts_ptr + part * HEIGHT * ROWS, cache_modifier=".cg")
    if steps_ptr is not None:
        total *= tl.load(steps_ptr + rows)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + outputs).to(tl.float32)
    tl.store(out_ptr + at, total.to(dtype), live)


@triton.jit
def _round_rows(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    peak = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 0)  # so that a NaN spoils its row
    step = tl.div_rn(peak, 127.0 if KIND == "int8" else 448.0)
    tl.store(steps_ptr + row, step)
    x = tl.div_rn(x, tl.where(step == 0, 1.0, step))
    # Adding 1.5 * 2^23 units rounds half to even. An e4m3's unit is an eighth of its power of two.
    unit = 1.0
    if KIND == "fp8":
        unit = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6) / 8
    x = (x + unit * 12582912.0) - unit * 12582912.0
    tl.store(out_ptr + row * WIDTH + columns, x.to(out_ptr.dtype.element_ty), columns < WIDTH)


def rows_for(matrix: Matrix, x: Tensor, card: Card, tile: tiles.ProductTile) -> tuple[Tensor, Tensor | None]:
    """The rows as `accumulate` takes them, and if they are rounded to 8 bits, the float32 scale of each."""
    format, (count, width) = matrix.format, x.shape
    if width != matrix.inputs:
        raise ValueError(f"The rows have {width} features, and the weight takes {matrix.inputs}.")
    if not format.eight_bit_inputs:
        return x.contiguous(), None
    # Where the card can't multiply the codes as they are, they are held in the rows' dtype.
    direct = (format.group or 0) % tile.depth == 0 and not format.zero_points and card.capability >= 80
    dtype = {"int8": torch.int8, "fp8": torch.float8_e4m3fn if card.has_fp8 else x.dtype}[format.kind]
    out, steps = x.new_empty(x.shape, dtype=dtype if direct else x.dtype), x.new_empty(count, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    warps = min(max(4, columns // tiles.ELEMENTS), 32)
    _round_rows[(count,)](
        x.contiguous(), out, steps, width, format.kind, columns, num_warps=warps, enable_fp_fusion=True
    )
    return out, steps


class CodedLayout(Layout):
    """The plain layout. cuBLAS takes a matrix in the rows' own dtype, and the kernel above any other."""

    def __init__(self, card: Card, device: torch.device) -> None:
        self._card = card
        self._arrivals = torch.zeros(4096, dtype=torch.int32, device=device)
        """For each tile, how many of the programs that share it are done. Every launch leaves zeros."""

    def product(self, matrix: Matrix, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        if matrix.is_plain(x.dtype) or expert is not None:
            return super().product(matrix, x, bias, expert)
        return self.multiply(matrix, x, bias, x.dtype)

    def multiply(
        self, matrix: Matrix, x: Tensor, bias: Tensor | None, dtype: torch.dtype, tile: tiles.ProductTile | None = None
    ) -> Tensor:
        """With our kernel, into this dtype."""
        out = x.new_empty(len(x), matrix.outputs, dtype=dtype)
        if not len(x):
            return out
        tile = tile or tiles.for_product(self._card, matrix, len(x), x.dtype)
        grid = triton.cdiv(len(x), tile.rows), triton.cdiv(matrix.outputs, tile.outputs)
        splits, parts = tile.splits if grid[0] * grid[1] <= len(self._arrivals) else 1, None
        if splits > 1:
            parts = x.new_empty(*grid, splits, tile.outputs, tile.rows, dtype=torch.float32)
        _product[(*grid, splits)](
            *rows_for(matrix, x, self._card, tile),
            bias,
            out,
            parts,
            self._arrivals,
            len(x),
            OUTPUTS=matrix.outputs,
            **arguments_of(matrix, self._card, tile),
        )
        return out
