"""The experts' MLPs as grouped matrix products. The host never learns who chose whom.

A pick is one (token, expert) choice. Picks are sorted by expert and each expert's are cut into tiles. The grid holds
the most tiles that any routing could need, and a program finds its own from the experts' bounds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.gpu import tiles
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.gpu.pointwise import gated
from diffulex.kernels.gpu.products import accumulate, arguments_of, rows_for
from diffulex.kernels.linear import Experts
from diffulex.kernels.matrix import Matrix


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
    steps_ptr: tl.tensor,
    out_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    EXPERTS: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out[p] = weight[expert of p] @ x[p // PICKS_PER_ROW]. A gated weight has 2 * OUTPUTS rows."""
    dtype = out_ptr.dtype.element_ty
    COLUMNS: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
    # Columns vary fastest, so that programs which run together read the same rows and the same expert.
    column_tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, first_column = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * COLUMNS
    lanes = tl.arange(0, EXPERT_LANES)
    starts = tl.load(bounds_ptr + 2 * lanes, lanes < EXPERTS, 0)
    counts = tl.cdiv(tl.load(bounds_ptr + 2 * lanes + 1, lanes < EXPERTS, 0) - starts, ROWS)
    earlier = tl.cumsum(counts, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    ranks = tl.load(bounds_ptr + 2 * expert) + (tile - tl.sum(tl.where(earlier, counts, 0), 0)) * ROWS
    ranks += tl.arange(0, ROWS)
    end = tl.load(bounds_ptr + 2 * expert + 1)
    picks = tl.load(order_ptr + tl.minimum(ranks, end - 1)).to(tl.int64)[None, :]
    rows = picks // PICKS_PER_ROW

    # The upper half of a gated tile is the gate's, so one product serves both.
    within = tl.arange(0, HEIGHT)[:, None]
    outputs = tl.minimum(first_column + within % COLUMNS, OUTPUTS - 1) + within // COLUMNS * OUTPUTS
    outputs += expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS)
    total = accumulate(
        x_ptr + rows * INPUTS, outputs, 0, tl.cdiv(INPUTS, DEPTH),
        values_ptr, scales_ptr, zeros_ptr, divisors_ptr, INPUTS, KIND, GROUP, HAS_FP8, DEPTH,
    )  # fmt: skip
    if steps_ptr is not None:
        total *= tl.load(steps_ptr + rows)
    out = total.to(dtype)
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(out, 2, COLUMNS, ROWS), 1, 2, 0))
        out = gated(gate, up, GELU)
    columns = first_column + tl.arange(0, COLUMNS)[:, None]
    tl.store(out_ptr + picks * OUTPUTS + columns, out, (ranks < end)[None, :] & (columns < OUTPUTS))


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


def grouped_mlp(
    x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor, card: Card, tile: tiles.ProductTile | None = None
) -> Tensor:
    (count, hidden), per_row, picks = x.shape, chosen.shape[1], chosen.numel()
    out = x.new_empty(count, hidden)
    if not count:
        return out
    order = x.new_empty(picks, dtype=torch.int32)
    bounds = x.new_empty(experts.count, 2, dtype=torch.int32)
    _sort[(experts.count,)](chosen.contiguous(), order, bounds, picks, tiles.ELEMENTS, enable_fp_fusion=True)

    def product(inputs: Tensor, weight: Matrix, outputs: int, picks_per_row: int) -> Tensor:
        own = tile or tiles.for_experts(card, weight, picks, x.dtype)
        result, row_tiles = x.new_empty(picks, outputs), min(picks, picks // own.rows + experts.count)
        _grouped_product[(row_tiles * triton.cdiv(weight.outputs, own.outputs),)](
            *rows_for(weight, inputs, card, own),
            result,
            order,
            bounds,
            EXPERTS=experts.count,
            PICKS_PER_ROW=picks_per_row,
            OUTPUTS=outputs,
            GATED=weight.outputs == 2 * outputs,
            GELU=experts.activation == "gelu_tanh",
            EXPERT_LANES=triton.next_power_of_2(experts.count),
            **arguments_of(weight, card, own),
        )
        return result

    outputs = product(product(x, experts.gate_up, experts.width, per_row), experts.down, hidden, 1)
    columns = min(triton.next_power_of_2(hidden), tiles.ELEMENTS)
    rows = tiles.ELEMENTS // columns
    _weighted_sum[(triton.cdiv(count, rows), triton.cdiv(hidden, columns))](
        outputs, weights.contiguous(), out, count, per_row, hidden, rows, columns, enable_fp_fusion=True
    )
    return out
