"""All that a router does after its product, in one launch. A program takes a row, or a block of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.gpu.tiles import ELEMENTS
from diffulex.kernels.linear import Routing


@triton.jit
def _places(scores: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The place of each of a row's COUNT best, and COUNT or more for the rest. Ties go to the first."""
    lanes = tl.arange(0, scores.shape[1])[None, :]
    scores = tl.where(scores == scores, scores, float("inf"))
    places = tl.broadcast_to(tl.where(exists, COUNT, COUNT + 1), scores.shape)
    for place in range(COUNT):
        top = tl.max(tl.where(places == COUNT, scores, float("-inf")), 1, keep_dims=True)
        first = tl.min(tl.where((places == COUNT) & (scores == top), lanes, scores.shape[1]), 1, keep_dims=True)
        places = tl.where(lanes == first, place, places)
    return places


@triton.jit(do_not_specialize=["count"])
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    PICKS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    MEMBER_LANES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, ROWS)[:, None]
    live = (rows < count) & (tl.arange(0, ROWS)[:, None] < BLOCK)
    lanes = tl.arange(0, GROUP_LANES * MEMBER_LANES)[None, :]
    experts = lanes // MEMBER_LANES * (EXPERTS // GROUPS) + lanes % MEMBER_LANES
    exists = (lanes // MEMBER_LANES < GROUPS) & (lanes % MEMBER_LANES < EXPERTS // GROUPS)
    logits = tl.load(logits_ptr + rows * EXPERTS + experts, live & exists, 0.0).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        logits = tl.where(exists, logits, float("-inf"))
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)

    allowed = scores if bias_ptr is None else scores + tl.load(bias_ptr + experts, exists, 0.0)
    allowed = tl.where(live & exists, allowed, float("-inf"))
    if KEPT_GROUPS < GROUPS:
        members = tl.reshape(allowed, ROWS * GROUP_LANES, MEMBER_LANES)
        best_two = _places(members, tl.arange(0, MEMBER_LANES)[None, :] < EXPERTS // GROUPS, 2) < 2
        worth = tl.reshape(tl.sum(tl.where(best_two, members, 0.0), 1), ROWS, GROUP_LANES)
        kept = _places(worth, tl.arange(0, GROUP_LANES)[None, :] < GROUPS, KEPT_GROUPS) < KEPT_GROUPS
        members = tl.where(tl.reshape(kept, ROWS * GROUP_LANES, 1), members, float("-inf"))
        allowed = tl.reshape(members, allowed.shape)
    if CAPACITY < EXPERTS:
        kept = _places(tl.max(allowed, 0, keep_dims=True), exists, CAPACITY) < CAPACITY
        allowed = tl.where(kept, allowed, float("-inf"))

    places = _places(allowed, exists, PICKS)
    if NORMALIZE:
        scores /= tl.sum(tl.where(places < PICKS, scores, 0.0), 1, keep_dims=True) + 1e-20
    scores *= scale
    if gains_ptr is not None:
        scores *= tl.load(gains_ptr + experts, exists, 0.0)
    for place in tl.static_range(PICKS):
        at, is_it = rows * PICKS + place, places == place
        tl.store(chosen_ptr + at, tl.sum(tl.where(is_it, experts, 0), 1, keep_dims=True), live)
        tl.store(weights_ptr + at, tl.sum(tl.where(is_it, scores, 0.0), 1, keep_dims=True), live)


def route(logits: Tensor, routing: Routing, bias: Tensor | None, gains: Tensor | None) -> tuple[Tensor, Tensor]:
    count, experts = logits.shape
    chosen, weights = (logits.new_empty(count, routing.picks, dtype=dtype) for dtype in (torch.int64, torch.float32))
    (groups, kept_groups), (block, capacity) = routing.groups or (1, 1), routing.blocks or (1, experts)
    rows, group_lanes, member_lanes = map(triton.next_power_of_2, (block, groups, experts // groups))
    if count:
        _route[(triton.cdiv(count, block),)](
            logits.contiguous(),
            bias,
            gains,
            chosen,
            weights,
            count,
            float(routing.scale),
            EXPERTS=experts,
            PICKS=routing.picks,
            SIGMOID=routing.sigmoid,
            NORMALIZE=routing.normalize,
            GROUPS=groups,
            KEPT_GROUPS=kept_groups,
            BLOCK=block,
            CAPACITY=capacity,
            ROWS=rows,
            GROUP_LANES=group_lanes,
            MEMBER_LANES=member_lanes,
            num_warps=min(triton.cdiv(rows * group_lanes * member_lanes, ELEMENTS // 2), 16),
            enable_fp_fusion=True,
        )
    return chosen, weights
