"""The experts' MLPs as grouped matrix products. The host never learns who chose whom.

A pick is one (token, expert) choice. Picks are sorted by expert and each expert's are cut into tiles. The grid holds
the most tiles that any routing could need, and a program finds its own from the experts' bounds. A shared expert
comes after the others, and is every row's last pick.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.gpu import tiles
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.gpu.pointwise import act_mul, gated
from diffulex.kernels.gpu.products import PLANES, accumulate, arguments_of, rows_for
from diffulex.kernels.linear import Experts
from diffulex.kernels.matrix import Matrix
from diffulex.kernels.reordered import Reordered


@triton.jit
def _expert_of(
    chosen_ptr: tl.tensor, at: tl.tensor, picks: tl.tensor, CHOSEN: tl.constexpr, SHARED: tl.constexpr
) -> tl.tensor:
    row, pick = at // (CHOSEN + SHARED), at % (CHOSEN + SHARED)
    return tl.load(chosen_ptr + row * CHOSEN + pick, (at < picks) & (pick < CHOSEN), tl.num_programs(0) - 1)


@triton.jit(do_not_specialize=["picks"])
def _sort(
    chosen_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    picks: tl.tensor,
    CHOSEN: tl.constexpr,
    SHARED: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """A stable counting sort, with one program for each expert."""
    expert = tl.program_id(0)
    start = expert * 0
    for first in range(0, picks, SCAN):
        at = first + tl.arange(0, SCAN)
        start += tl.sum(((at < picks) & (_expert_of(chosen_ptr, at, picks, CHOSEN, SHARED) < expert)).to(tl.int32), 0)
    end = start
    for first in range(0, picks, SCAN):
        at = first + tl.arange(0, SCAN)
        mine = (at < picks) & (_expert_of(chosen_ptr, at, picks, CHOSEN, SHARED) == expert)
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
    shared_values_ptr: tl.tensor,
    shared_scales_ptr: tl.tensor,
    shared_zeros_ptr: tl.tensor,
    shared_divisors_ptr: tl.tensor,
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
    if shared_values_ptr is not None:
        is_shared = expert == EXPERTS - 1
        expert = tl.where(is_shared, 0, expert)
        values_ptr = tl.where(is_shared, shared_values_ptr, values_ptr)
        if scales_ptr is not None:
            scales_ptr = tl.where(is_shared, shared_scales_ptr, scales_ptr)
        if zeros_ptr is not None:
            zeros_ptr = tl.where(is_shared, shared_zeros_ptr, zeros_ptr)
        if divisors_ptr is not None:
            divisors_ptr = tl.where(is_shared, shared_divisors_ptr, divisors_ptr)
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
    CHOSEN: tl.constexpr,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (rows < count) & (columns < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for pick in tl.static_range(CHOSEN + SHARED):
        output = tl.load(outputs_ptr + (rows * (CHOSEN + SHARED) + pick) * WIDTH + columns, live, 0.0).to(tl.float32)
        if pick < CHOSEN:
            output *= tl.load(weights_ptr + rows * CHOSEN + pick, rows < count, 0.0).to(tl.float32)
        total += output
    tl.store(out_ptr + rows * WIDTH + columns, total.to(out_ptr.dtype.element_ty), live)


def grouped_mlp(
    x: Tensor,
    experts: Experts,
    chosen: Tensor,
    weights: Tensor,
    shared: tuple[Matrix, Matrix] | None,
    card: Card,
    change: tiles.Change[tiles.ProductTile] = lambda tile: tile,
) -> Tensor:
    (count, hidden), per_row, extra = x.shape, chosen.shape[1], int(shared is not None)
    out, picks, stack = x.new_empty(count, hidden), count * (per_row + extra), experts.count + extra
    if not count:
        return out
    order, bounds = x.new_empty(picks, dtype=torch.int32), x.new_empty(stack, 2, dtype=torch.int32)
    _sort[(stack,)](chosen.contiguous(), order, bounds, picks, per_row, extra, tiles.ELEMENTS, enable_fp_fusion=True)

    def product(inputs: Tensor, weight: Matrix, beside: Matrix | None, outputs: int) -> Tensor:
        if isinstance(weight, Reordered):  # Each pick gets a row of its own, in its expert's order.
            rows = inputs.repeat_interleave(picks // len(inputs), 0)
            gathered = [(rows.gather(1, piece.order[chosen.flatten()]), piece.matrix) for piece in weight.pieces]
            if len(gathered) == 1:
                return product(*gathered[0], None, outputs)
            return act_mul(torch.cat([product(*each, None, outputs) for each in gathered], 1), experts.activation)
        own = change(tiles.for_experts(card, weight, picks, x.dtype))
        result, row_tiles = x.new_empty(picks, outputs), min(picks, picks // own.rows + stack)
        _grouped_product[(row_tiles * triton.cdiv(weight.outputs, own.outputs),)](
            *rows_for(weight, inputs, card, own),
            result,
            order,
            bounds,
            **{f"shared_{name}_ptr": beside and beside.planes.get(name) for name in PLANES},
            EXPERTS=stack,
            PICKS_PER_ROW=picks // len(inputs),
            OUTPUTS=outputs,
            GATED=weight.outputs == 2 * outputs,
            GELU=experts.activation == "gelu_tanh",
            EXPERT_LANES=triton.next_power_of_2(stack),
            **arguments_of(weight, card, own),
        )
        return result

    gate_up, down = shared or (None, None)
    outputs = product(product(x, experts.gate_up, gate_up, experts.width), experts.down, down, hidden)
    columns = min(triton.next_power_of_2(hidden), tiles.ELEMENTS)
    rows = tiles.ELEMENTS // columns
    _weighted_sum[(triton.cdiv(count, rows), triton.cdiv(hidden, columns))](
        outputs, weights.contiguous(), out, count, per_row, extra, hidden, rows, columns, enable_fp_fusion=True
    )
    return out
