"""Paged attention with a key range per query.

The query heads that share a K/V head are folded into rows: a request of n tokens is n * group rows, cut into tiles,
so K/V are read once per tile whatever the head ratio. When there are too few tiles to fill the GPU, each tile's keys
are split among several programs, and a second kernel merges their partial softmaxes.

A CUDA graph fixes the grid before it knows how its rows fall into requests. So the grid is sized for the rows alone,
and the programs count the tiles on the device and share them out.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.batch import Batch
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.gpu.store import rotate_and_store
from diffulex.kernels.ops import Attention, HeadNorms, Rotation
from diffulex.kernels.pool import AttentionShape, Pool

_MAX_SPLITS = 16
_KEYS_PER_SPLIT = 64
"""With fewer, a split writes more than it reads."""


@triton.jit
def _gather(
    base_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    first_slot: tl.tensor,
    slots: tl.tensor,
    stored: tl.tensor,
    dtype: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One head's keys or values. A slot that isn't `stored` may hold NaN, which a zero weight would not cancel."""
    dims, places = tl.arange(0, COLUMNS)[None, :], first_slot + slots
    x = tl.load((base_ptr + places * DIM)[:, None] + dims, stored[:, None] & (dims < DIM), 0)
    if steps_ptr is not None:
        x = (x.to(tl.float32) * tl.load(steps_ptr + places, stored, 0.0)[:, None]).to(dtype)
    return x


@triton.jit(do_not_specialize=["requests", "table_width", "pool_slots", "kv_heads", "group", "room"])
def _attend(
    queries_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    table_ptr: tl.tensor,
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
    tiles = tl.load(tile_ends_ptr + requests - 1).to(tl.int32)
    splits = _splits(tiles * kv_heads, tl.num_programs(0), room)
    # Tiles vary fastest, so that programs which run together read the same keys.
    for item in range(tl.program_id(0), tiles * kv_heads * splits, tl.num_programs(0)):
        tile, kv_head, split = item % tiles, item // tiles % kv_heads, item // (tiles * kv_heads)
        request = tl.load(owners_ptr + tile)
        start, end = tl.load(starts_ptr + request).to(tl.int32), tl.load(starts_ptr + request + 1).to(tl.int32)
        first_tile = tl.load(tile_ends_ptr + request).to(tl.int32) - tl.cdiv((end - start) * group, ROWS)
        folded = start * group + (tile - first_tile) * ROWS + tl.arange(0, ROWS)
        tokens = folded // group
        live = tokens < end
        heads = (tokens * kv_heads + kv_head) * group + folded % group
        dims = tl.arange(0, COLUMNS)[None, :]
        q = tl.load((queries_ptr + heads.to(tl.int64) * DIM)[:, None] + dims, live[:, None] & (dims < DIM), 0.0)

        see = tl.load(see_ptr + tokens, live, 0).to(tl.int32)
        high = tl.max(see, 0)
        low = high * 0
        if WINDOW is not None:
            floor = tl.load(anchors_ptr + tokens, live, 0).to(tl.int32) - WINDOW + 1
            low = tl.maximum(tl.min(tl.where(live, floor, high), 0), 0)
        if blind_ptr is not None:
            blind = tl.load(blind_ptr + tokens, live, -1).to(tl.int32)
        share = tl.cdiv(tl.maximum(tl.cdiv(high - low, splits), LEAST_KEYS), KEYS) * KEYS
        low += split * share
        high = tl.minimum(high, low + share)

        pages_ptr = table_ptr + request * table_width
        keys_from, values_from = kv_head.to(tl.int64) * pool_slots, (kv_heads + kv_head).to(tl.int64) * pool_slots
        peak = tl.full([ROWS], float("-inf"), tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
        for block in range(low, high, KEYS):
            keys = block + tl.arange(0, KEYS)
            slots = tl.load(pages_ptr + keys // PAGE, keys < high, 0).to(tl.int32) * PAGE + keys % PAGE
            k = _gather(pool_ptr, scales_ptr, keys_from, slots, keys < high, q.dtype, DIM, COLUMNS)
            # `high` is the largest bound or a whole number of blocks, so this hides the keys that weren't loaded too.
            visible = keys[None, :] < see[:, None]
            if WINDOW is not None:
                visible &= keys[None, :] >= floor[:, None]
            if blind_ptr is not None:
                visible &= keys[None, :] != blind[:, None]
            scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
            top = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(top == float("-inf"), 0.0, top)
            weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
            total = total * decay + tl.sum(weights, 1)
            v = _gather(pool_ptr, scales_ptr, values_from, slots, keys < high, q.dtype, DIM, COLUMNS)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
            peak = top

        if stats_ptr is None:
            mixed = mixed / tl.where(total == 0, 1.0, total)[:, None]
        else:
            heads = heads * room + split
            tl.store(stats_ptr + 2 * heads, peak, live)
            tl.store(stats_ptr + 2 * heads + 1, total, live)
            live &= peak != float("-inf")  # the merge reads no split that had nothing to see
        rows_ptr = (out_ptr + heads.to(tl.int64) * DIM)[:, None]
        tl.store(rows_ptr + dims, mixed.to(out_ptr.dtype.element_ty), live[:, None] & (dims < DIM))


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
    mixed = tl.load(parts_ptr + parts[:, None] * DIM + dims[None, :], written, 0.0)
    out = tl.sum(mixed * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out_ptr + head * DIM + dims, out.to(out_ptr.dtype.element_ty), dims < DIM)


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _tile(card: Card, columns: int, pool: Pool, page_size: int) -> _Tile:
    """The largest that spills no register and fits the shared memory, as tests/kernels/test_compile.py holds."""
    if pool.dtype == torch.float32 or card.capability < 80:  # no tensor cores
        return _Tile(16, 32, 8, 2) if columns <= 128 else _Tile(16, 16, 8, 1)
    if columns > 256:
        return _Tile(16, 32, 8, 2)
    if columns > 128:  # Hopper's products take 64 rows, and read the queries from shared memory
        return _Tile(64, 16, 8, 3) if card.capability == 90 else _Tile(32, 32, 8, 2)
    # Decoding int8 takes registers, and so does a table with an entry for each key.
    is_roomy = card.capability in (80, 90, 100) and not pool.scales and page_size > 1
    return _Tile(64, 64 if is_roomy else 32, 8 if card.capability >= 120 else 4, 3)


class _Work(NamedTuple):
    """How one forward's attention is shared out, for the layers of one shape."""

    tile: _Tile
    columns: int
    programs: int
    splits: int
    """At most. The kernel takes fewer if the rows turn out to make more tiles than they would in one request."""
    tile_ends: Tensor
    """For each request, its tiles and those of the requests before it."""
    owners: Tensor
    """The request of each tile."""


def _share_out(batch: Batch, shape: AttentionShape, pool: Pool, card: Card) -> _Work:
    columns = max(16, triton.next_power_of_2(shape.head_dim))
    tile, group = _tile(card, columns, pool, batch.page_size), shape.heads // shape.kv_heads
    fewest = triton.cdiv(len(batch.ids) * group, tile.rows)
    most = fewest + len(batch.starts) - 2
    tile_ends = batch.starts.diff().mul_(group).add_(tile.rows - 1).floor_divide_(tile.rows).cumsum(0)
    owners = torch.searchsorted(tile_ends, torch.arange(most, device=tile_ends.device), right=True)
    filling = 2 * card.multiprocessors
    splits = max(1, min(filling // (fewest * shape.kv_heads), batch.max_keys // _KEYS_PER_SPLIT, _MAX_SPLITS))
    programs = min(most * shape.kv_heads * splits, max(filling, fewest * shape.kv_heads))
    return _Work(tile, columns, programs, splits, tile_ends, owners)


class TritonAttention(Attention):
    def __init__(self, batch: Batch, pool: Pool, card: Card) -> None:
        self._batch = batch
        self._pool = pool
        self._table = batch.page_table.contiguous()
        self._work = {shape: _share_out(batch, shape, pool, card) for shape in dict.fromkeys(pool.shapes)}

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
            work.owners,
            work.tile_ends,
            batch.starts,
            self._table,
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
            LEAST_KEYS=_KEYS_PER_SPLIT,
            ROWS=work.tile.rows,
            KEYS=work.tile.keys,
            COLUMNS=work.columns,
            num_warps=work.tile.warps,
            num_stages=work.tile.stages,
            enable_fp_fusion=True,
        )
        if stats is not None:
            counts = len(work.tile_ends), shape.kv_heads, work.programs, work.splits
            sizes = shape.head_dim, _MAX_SPLITS, work.columns
            _merge[(heads,)](parts, stats, work.tile_ends, out, *counts, *sizes, enable_fp_fusion=True)
        return out.index_select(0, batch.wanted) if wanted_only else out

    def _scales(self, layer: int) -> Tensor | None:
        return self._pool.scales[layer] if self._pool.scales else None
