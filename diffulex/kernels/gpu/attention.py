"""Paged attention with a key range per query.

The query heads that share a K/V head are folded into rows: a request of n tokens is n * group rows, cut into tiles,
so K/V are read once per tile whatever the head ratio. When there are too few tiles to fill the GPU, each tile's keys
are split among several programs, and a second kernel merges their partial softmaxes.

A CUDA graph fixes the grid before it knows how its rows fall into requests. So the grid is sized for the rows alone,
and the programs count the tiles on the device and share them out.

Most tiles of keys are seen whole by every row, and lie in whole pages. Those take a loop of their own, without masks.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.batch import Batch
from diffulex.kernels.gpu import tiles
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.gpu.store import rotate_and_store
from diffulex.kernels.ops import Attention, HeadNorms, Rotation
from diffulex.kernels.pool import AttentionShape, Pool


@triton.jit
def _slots(
    pages_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    first: tl.tensor,
    stored: tl.tensor,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Of the keys from `first` on, which is a multiple of KEYS. Without `stored` all are, and in whole pages."""
    within = tl.arange(0, KEYS)
    if stored is None and PAGE % KEYS == 0:
        slots = tl.load(pages_ptr + first // PAGE).to(tl.int32) * PAGE + first % PAGE + within
    elif stored is None and KEYS == 2 * PAGE:
        one, other = tl.load(pages_ptr + first // PAGE), tl.load(pages_ptr + first // PAGE + 1)
        slots = tl.where(within < PAGE, one.to(tl.int32), other.to(tl.int32) - 1) * PAGE + within
    else:
        keys = first + within
        pages = tl.load(pages_ptr + keys // PAGE, stored, None if stored is None else 0).to(tl.int32)
        slots = pages * PAGE + keys % PAGE
        if stored is not None and mixed_ptr is not None:
            listed = tl.load(mixed_ptr + ~pages * PAGE + keys % PAGE, pages < 0, 0).to(tl.int32)
            slots = tl.where(pages < 0, listed, slots)
    return slots


@triton.jit
def _gather(
    head: tl.tuple,
    slots: tl.tensor,
    stored: tl.tensor,
    dtype: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One head's keys or values. A slot that isn't `stored` may hold NaN, which a zero weight would not cancel."""
    dims, places = tl.arange(0, COLUMNS)[None, :], slots.to(tl.int64)
    stored = tl.full(slots.shape, True, tl.int1) if stored is None else stored
    x = tl.load((head[0] + places * DIM)[:, None] + dims, stored[:, None] & (dims < DIM), 0)
    if x.dtype == tl.int8:
        x = (x.to(tl.float32) * tl.load(head[1] + places, stored, 0.0)[:, None]).to(dtype)
    return x


@triton.jit
def _head(pool_ptr: tl.tensor, scales_ptr: tl.tensor, slot: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where a head's vectors start, and their scales if they have any."""
    return (pool_ptr + slot * DIM,) if scales_ptr is None else (pool_ptr + slot * DIM, scales_ptr + slot)


@triton.jit
def _fold_in(
    softmax: tl.tuple,
    q: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    slots: tl.tensor,
    stored: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One more tile of keys in a running softmax: each row's highest score, its weight, and its weighted values."""
    peak, total, weighted = softmax
    scores = tl.dot(q, tl.trans(_gather(keys, slots, stored, q.dtype, DIM, q.shape[1])), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    top = tl.maximum(peak, tl.max(scores, 1) * scale)
    shift = tl.where(top == float("-inf"), 0.0, top)
    weights, decay = tl.exp2(scores * scale - shift[:, None]), tl.exp2(peak - shift)
    v = _gather(values, slots, stored, q.dtype, DIM, q.shape[1])
    weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
    return top, total * decay + tl.sum(weights, 1), weighted


@triton.jit(do_not_specialize=["requests", "table_width", "pool_slots", "kv_heads", "group", "room"])
def _attend(
    queries_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    table_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    see_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    blind_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    requests: tl.tensor,
    table_width: tl.tensor,
    pool_slots: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    room: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `stats_ptr`, the output has `room` for that many splits of each head."""
    count = tl.load(tile_ends_ptr + requests - 1).to(tl.int32)
    splits = _splits(count * kv_heads, tl.num_programs(0), room)
    # Tiles vary fastest, so that programs which run together read the same keys.
    for item in range(tl.program_id(0), count * kv_heads * splits, tl.num_programs(0)):
        tile, kv_head, split = item % count, item // count % kv_heads, item // (count * kv_heads)
        request = tile * 0
        for some in range(0, requests, 256):
            others = some + tl.arange(0, 256)
            request += tl.sum((tl.load(tile_ends_ptr + others, others < requests, count) <= tile).to(tl.int32), 0)
        start, end = tl.load(starts_ptr + request).to(tl.int32), tl.load(starts_ptr + request + 1).to(tl.int32)
        first_tile = tl.load(tile_ends_ptr + request).to(tl.int32) - tl.cdiv((end - start) * group, ROWS)
        folded = start * group + (tile - first_tile) * ROWS + tl.arange(0, ROWS)
        tokens = folded // group
        live = tokens < end
        heads = (tokens * kv_heads + kv_head) * group + folded % group
        dims = tl.arange(0, COLUMNS)[None, :]
        q = tl.load((queries_ptr + heads.to(tl.int64) * DIM)[:, None] + dims, live[:, None] & (dims < DIM), 0.0)

        # Some row sees each end of the keys from `low` to `high`, and all rows see all from `clear` to `unclear`.
        see = tl.load(see_ptr + tokens, live, 0).to(tl.int32)
        high = tl.max(see, 0)
        low, clear, limits = high * 0, high * 0, tl.where(live, see, high)
        if WINDOW is not None:
            floor = tl.maximum(tl.load(anchors_ptr + tokens, live, 0).to(tl.int32) - WINDOW + 1, 0)
            low, clear = tl.min(tl.where(live, floor, high), 0) // KEYS * KEYS, tl.cdiv(tl.max(floor, 0), KEYS) * KEYS
        if blind_ptr is not None:
            blind = tl.load(blind_ptr + tokens, live, -1).to(tl.int32)
            limits = tl.where(blind < 0, limits, tl.minimum(limits, blind))
        share = tl.cdiv(tl.maximum(tl.cdiv(high - low, splits), LEAST_KEYS), KEYS) * KEYS
        low += split * share
        high = tl.minimum(high, low + share)
        clear, unclear = tl.maximum(clear, low), tl.minimum(tl.min(limits, 0), high)
        pages_ptr = table_ptr + request.to(tl.int64) * table_width
        if mixed_ptr is not None:
            for page in range(clear // PAGE, tl.cdiv(unclear, PAGE), 128):
                pages = page + tl.arange(0, 128)
                is_mixed = tl.load(pages_ptr + pages, pages * PAGE < unclear, 0) < 0
                unclear = tl.min(tl.where(is_mixed, pages * PAGE, unclear), 0)
        easy = tl.maximum(unclear - clear, 0) // KEYS * KEYS

        k = _head(pool_ptr, scales_ptr, kv_head.to(tl.int64) * pool_slots, DIM)
        v = _head(pool_ptr, scales_ptr, (kv_heads + kv_head).to(tl.int64) * pool_slots, DIM)
        zeros = tl.zeros([ROWS], tl.float32)
        softmax = zeros - float("inf"), zeros, tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(clear, clear + easy, KEYS):
            softmax = _fold_in(
                softmax, q, k, v, _slots(pages_ptr, None, first, None, PAGE, KEYS), None, None, scale, DIM
            )
        for rest in range(low, high - easy, KEYS):
            first = tl.where(rest < clear, rest, rest + easy)
            keys = first + tl.arange(0, KEYS)
            # `high` is the largest bound or a whole number of tiles, so this hides the keys that aren't loaded too.
            visible = keys[None, :] < see[:, None]
            if WINDOW is not None:
                visible &= keys[None, :] >= floor[:, None]
            if blind_ptr is not None:
                visible &= keys[None, :] != blind[:, None]
            slots = _slots(pages_ptr, mixed_ptr, first, keys < high, PAGE, KEYS)
            softmax = _fold_in(softmax, q, k, v, slots, keys < high, visible, scale, DIM)
        peak, total, weighted = softmax

        if stats_ptr is None:
            weighted = weighted / tl.where(total == 0, 1.0, total)[:, None]
        else:
            heads = heads * room + split
            tl.store(stats_ptr + 2 * heads, peak, live)
            tl.store(stats_ptr + 2 * heads + 1, total, live)
            live &= peak != float("-inf")  # the merge reads no split that had nothing to see
        rows_ptr = (out_ptr + heads.to(tl.int64) * DIM)[:, None]
        tl.store(rows_ptr + dims, weighted.to(out_ptr.dtype.element_ty), live[:, None] & (dims < DIM))


@triton.jit
def _splits(items: tl.tensor, programs: tl.tensor, room: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(programs // tl.maximum(items, 1), room), 1)


@triton.jit(do_not_specialize=["requests", "kv_heads", "programs", "room"])
def _merge(
    parts_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    requests: tl.tensor,
    kv_heads: tl.tensor,
    programs: tl.tensor,
    room: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    splits = _splits(tl.load(tile_ends_ptr + requests - 1).to(tl.int32) * kv_heads, programs, room)
    parts, live = head * room + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    dims = tl.arange(0, COLUMNS)
    peaks = tl.load(stats_ptr + 2 * parts, live, float("-inf"))
    top = tl.max(peaks, 0)
    weights = tl.exp2(peaks - tl.where(top == float("-inf"), 0.0, top))
    total = tl.sum(weights * tl.load(stats_ptr + 2 * parts + 1, live, 0.0), 0)
    written = (peaks != float("-inf"))[:, None] & (dims < DIM)[None, :]
    weighted = tl.load(parts_ptr + parts[:, None] * DIM + dims[None, :], written, 0.0)
    out = tl.sum(weighted * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out_ptr + head * DIM + dims, out.to(out_ptr.dtype.element_ty), dims < DIM)


class _Work(NamedTuple):
    """How one forward's attention is shared out, for the layers of one shape."""

    tile: tiles.AttentionTile
    columns: int
    programs: int
    splits: int
    """At most. The kernel takes fewer if the rows turn out to make more tiles than they would in one request."""
    tile_ends: Tensor
    """For each request, its tiles and those of the requests before it."""


def _share_out(batch: Batch, shape: AttentionShape, card: Card, tile: tiles.AttentionTile) -> _Work:
    columns = max(16, triton.next_power_of_2(shape.head_dim))
    group = shape.heads // shape.kv_heads
    fewest = triton.cdiv(len(batch.ids) * group, tile.rows)
    most = fewest + len(batch.starts) - 2
    tile_ends = (batch.starts.diff() * (group / tile.rows)).ceil_().cumsum(0, dtype=torch.int64)  # exact in float32
    filling = 2 * card.multiprocessors
    splits = max(1, min(filling // (fewest * shape.kv_heads), batch.max_keys // tile.least_keys, tile.splits))
    programs = min(most * shape.kv_heads * splits, max(filling, fewest * shape.kv_heads))
    return _Work(tile, columns, programs, splits, tile_ends)


class TritonAttention(Attention):
    def __init__(
        self, batch: Batch, pool: Pool, card: Card, change: tiles.Change[tiles.AttentionTile] = lambda tile: tile
    ) -> None:
        self._batch = batch
        self._pool = pool
        self._table = batch.page_table.contiguous()
        self._work = {
            shape: _share_out(batch, shape, card, change(tiles.for_attention(card, shape, pool)))
            for shape in dict.fromkeys(pool.shapes)
        }

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None = None) -> Tensor:
        pool = self._pool
        return rotate_and_store(
            qkv, pool.shapes[layer], rotation, norms, self._batch.slots, pool.layers[layer], self._scales(layer)
        )

    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        batch, shape, pool = self._batch, self._pool.shapes[layer], self._pool.layers[layer]
        work, heads = self._work[shape], len(queries) * shape.heads
        parts = out = queries.new_empty(len(queries), shape.heads * shape.head_dim)
        stats = None
        if work.splits > 1:
            parts = queries.new_empty(heads, work.splits, shape.head_dim, dtype=torch.float32)
            stats = parts.new_empty(heads, work.splits, 2)
        _attend[(work.programs,)](
            queries,
            pool,
            self._scales(layer),
            work.tile_ends,
            batch.starts,
            self._table,
            batch.mixed,
            batch.see,
            batch.anchors,
            batch.blind,
            parts,
            stats,
            len(work.tile_ends),
            self._table.shape[1],
            pool.shape[2],
            shape.kv_heads,
            shape.heads // shape.kv_heads,
            work.splits,
            shape.scale * math.log2(math.e),
            DIM=shape.head_dim,
            PAGE=batch.page_size,
            WINDOW=shape.window,
            LEAST_KEYS=work.tile.least_keys,
            ROWS=work.tile.rows,
            KEYS=work.tile.keys,
            COLUMNS=work.columns,
            num_warps=work.tile.warps,
            num_stages=work.tile.stages,
            enable_fp_fusion=True,
        )
        if stats is not None:
            counts = len(work.tile_ends), shape.kv_heads, work.programs, work.splits
            sizes = shape.head_dim, work.tile.splits, work.columns
            _merge[(heads,)](parts, stats, work.tile_ends, out, *counts, *sizes, enable_fp_fusion=True)
        return out.index_select(0, batch.wanted) if wanted_only else out

    def _scales(self, layer: int) -> Tensor | None:
        return self._pool.scales[layer] if self._pool.scales else None
