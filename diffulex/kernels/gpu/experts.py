"""The experts' MLPs as grouped matrix products. The host never learns who chose whom.

A pick is one (token, expert) choice. Picks are sorted by expert and each expert's are cut into tiles. The grid holds
the most tiles that any routing could need, and a program finds its own from the experts' bounds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.gpu.pointwise import gated
from diffulex.kernels.gpu.products import arguments_of, weight_tile
from diffulex.kernels.linear import Experts
from diffulex.kernels.matrix import Matrix

_SCAN = 1024


@triton.jit(do_not_specialize=["picks"])
def _sort(
    chosen_ptr: tl.tensor, order_ptr: tl.tensor, bounds_ptr: tl.tensor, picks: tl.tensor, SCAN: tl.constexpr
) -> None:
    """A stable counting sort, with one program for each expert."""
    expert = tl.program_id(0)
    start = expert * 0
    for first in range(0, picks, SCAN):
        at = first + tl.arange(0, SCAN)
        start += tl.sum((tl.load(chosen_ptr + at, at < picks, expert) < expert).to(tl.int32), 0)
    end = start
    for first in range(0, picks, SCAN):
        at = first + tl.arange(0, SCAN)
        mine = tl.load(chosen_ptr + at, at < picks, -1) == expert
        tl.store(order_ptr + end + tl.cumsum(mine.to(tl.int32), 0) - 1, at, mine)
        end += tl.sum(mine.to(tl.int32), 0)
    tl.store(bounds_ptr + 2 * expert, start)
    tl.store(bounds_ptr + 2 * expert + 1, end)


@triton.jit
def _grouped_product(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out[p] = weight[expert of p] @ x[p // PICKS_PER_ROW]. A gated weight has 2 * OUTPUTS rows."""
    # Columns vary fastest, so that programs which run together read the same rows and the same expert.
    column_tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // column_tiles
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    lanes = tl.arange(0, EXPERT_LANES)
    starts = tl.load(bounds_ptr + 2 * lanes, lanes < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(bounds_ptr + 2 * lanes + 1, lanes < EXPERTS, 0) - starts, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    ranks = tl.load(bounds_ptr + 2 * expert) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS
    ranks += tl.arange(0, ROWS)
    live = ranks < tl.load(bounds_ptr + 2 * expert + 1)
    picks = tl.load(order_ptr + ranks, live, 0).to(tl.int64)[:, None]

    x_ptr += picks // PICKS_PER_ROW * INPUTS
    at, held = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + columns, columns < OUTPUTS
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    up = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        x = tl.load(x_ptr + depth[None, :], live[:, None] & (depth < INPUTS)[None, :], 0.0)
        weights = weight_tile(
            values_ptr, scales_ptr, zeros_ptr, divisors_ptr, at, held, first, INPUTS, KIND, GROUP, DEPTH
        )
        product = tl.dot(x, weights.to(x.dtype), product, input_precision="ieee")
        if GATED:
            weights = weight_tile(
                values_ptr, scales_ptr, zeros_ptr, divisors_ptr, at + OUTPUTS, held, first, INPUTS, KIND, GROUP, DEPTH
            )
            up = tl.dot(x, weights.to(x.dtype), up, input_precision="ieee")
    out = product.to(out_ptr.dtype.element_ty)
    if GATED:
        out = gated(out, up.to(out.dtype), GELU)
    tl.store(out_ptr + picks * OUTPUTS + columns, out, live[:, None] & (columns < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def _weighted_sum(
    outputs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    PICKS_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (rows < count) & (columns < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for pick in tl.static_range(PICKS_PER_ROW):
        picks = rows * PICKS_PER_ROW + pick
        output = tl.load(outputs_ptr + picks * WIDTH + columns, live, 0.0).to(tl.float32)
        total += output * tl.load(weights_ptr + picks, rows < count, 0.0).to(tl.float32)
    tl.store(out_ptr + rows * WIDTH + columns, total.to(out_ptr.dtype.element_ty), live)


def grouped_mlp(x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
    (count, hidden), per_row, picks = x.shape, chosen.shape[1], chosen.numel()
    out = x.new_empty(count, hidden)
    if not count:
        return out
    order = x.new_empty(picks, dtype=torch.int32)
    bounds = x.new_empty(experts.count, 2, dtype=torch.int32)
    _sort[(experts.count,)](chosen.contiguous(), order, bounds, picks, _SCAN, enable_fp_fusion=True)

    rows = 16 if picks <= 16 * experts.count else 64
    tiles = min(picks, picks // rows + experts.count)
    columns = 64

    def product(inputs: Tensor, weight: Matrix, outputs: int, picks_per_row: int) -> Tensor:
        result = x.new_empty(picks, outputs)
        _grouped_product[(tiles * triton.cdiv(outputs, columns),)](
            inputs,
            result,
            order,
            bounds,
            **arguments_of(weight),
            EXPERTS=experts.count,
            PICKS_PER_ROW=picks_per_row,
            OUTPUTS=outputs,
            GATED=weight.outputs == 2 * outputs,
            GELU=experts.activation == "gelu_tanh",
            EXPERT_LANES=triton.next_power_of_2(experts.count),
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=128 // x.dtype.itemsize,
            num_stages=4,
            enable_fp_fusion=True,
        )
        return result

    inner = product(x.contiguous(), experts.gate_up, experts.width, per_row)
    outputs = product(inner, experts.down, hidden, 1)
    width = min(triton.next_power_of_2(hidden), _SCAN)
    grid = (triton.cdiv(count, _SCAN // width), triton.cdiv(hidden, width))
    _weighted_sum[grid](
        outputs, weights.contiguous(), out, count, per_row, hidden, _SCAN // width, width, enable_fp_fusion=True
    )
    return out
