"""Paged attention with a key range per query.

The query heads that share a K/V head are folded into rows: a request of n tokens is n * GROUP rows, cut into tiles,
so K/V are read once per tile whatever the head ratio. When there are too few tiles to fill the GPU, each tile's keys
are split among several programs, and a second kernel merges their partial softmaxes.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.batch import Batch
from diffulex.kernels.gpu.store import rotate_and_store
from diffulex.kernels.ops import Attention, HeadNorms, Rotation
from diffulex.kernels.pool import AttentionShape, Pool

_PROGRAMS = 256
"""About two for each multiprocessor of an A100 or H100."""
_MAX_SPLITS = 16
_KEYS_PER_SPLIT = 128
"""With fewer, merging costs more than splitting saves."""


@triton.jit(do_not_specialize=["table_width", "pool_slots", "splits"])
def _attend(
    queries_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    table_ptr: tl.tensor,
    see_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    table_width: tl.tensor,
    pool_slots: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    request = tl.load(owners_ptr + tile)
    start, end = tl.load(starts_ptr + request), tl.load(starts_ptr + request + 1)
    first = start * GROUP + (tile - (start * GROUP // ROWS + request)) * ROWS
    if first >= end * GROUP:
        return
    folded = first + tl.arange(0, ROWS)
    tokens = folded // GROUP
    live = tokens < end
    heads = (tokens * KV_HEADS + kv_head) * GROUP + folded % GROUP
    dims = tl.arange(0, COLUMNS)[None, :]
    q = tl.load(queries_ptr + heads[:, None] * DIM + dims, live[:, None] & (dims < DIM), 0.0)

    see = tl.load(see_ptr + tokens, live, 0).to(tl.int32)
    high = tl.max(see, 0)
    low = high * 0
    if WINDOW is not None:
        floor = tl.load(anchors_ptr + tokens, live, 0).to(tl.int32) - WINDOW + 1
        low = tl.maximum(tl.min(tl.where(live, floor, high), 0), 0)
    if hidden_ptr is not None:
        hidden = tl.load(hidden_ptr + tokens, live, -1).to(tl.int32)
    share = tl.cdiv(tl.cdiv(high - low, splits), KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    table_ptr += request * table_width
    keys_ptr = pool_ptr + kv_head * pool_slots * DIM
    values_ptr = pool_ptr + (KV_HEADS + kv_head) * pool_slots * DIM
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    for block in range(low, high, KEYS):
        keys = block + tl.arange(0, KEYS)
        slots = tl.load(table_ptr + keys // PAGE, keys < high, 0) * PAGE + keys % PAGE
        # Slots from `high` on may hold NaN, which a zero weight would not cancel, so they are never loaded.
        at, stored = slots[:, None] * DIM + dims, (keys < high)[:, None] & (dims < DIM)
        k = tl.load(keys_ptr + at, stored, 0)
        if scales_ptr is not None:
            steps_ptr = scales_ptr + kv_head * pool_slots + slots
            k = (k.to(tl.float32) * tl.load(steps_ptr, keys < high, 0.0)[:, None]).to(q.dtype)
        # `high` is the largest bound or a whole number of blocks, so this hides the keys that weren't loaded too.
        visible = keys[None, :] < see[:, None]
        if WINDOW is not None:
            visible &= keys[None, :] >= floor[:, None]
        if hidden_ptr is not None:
            visible &= keys[None, :] != hidden[:, None]
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(top == float("-inf"), 0.0, top)
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(values_ptr + at, stored, 0)
        if scales_ptr is not None:
            steps = tl.load(steps_ptr + pool_slots.to(tl.int64) * KV_HEADS, keys < high, 0.0)
            v = (v.to(tl.float32) * steps[:, None]).to(q.dtype)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = top

    if stats_ptr is None:
        mixed = mixed / tl.where(total == 0, 1.0, total)[:, None]
    else:
        heads = heads * splits + split
        tl.store(stats_ptr + 2 * heads, peak, live)
        tl.store(stats_ptr + 2 * heads + 1, total, live)
    tl.store(out_ptr + heads[:, None] * DIM + dims, mixed.to(out_ptr.dtype.element_ty), live[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    parts, live = head * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    dims = tl.arange(0, COLUMNS)
    peaks = tl.load(stats_ptr + 2 * parts, live, float("-inf"))
    top = tl.max(peaks, 0)
    weights = tl.exp2(peaks - tl.where(top == float("-inf"), 0.0, top))
    total = tl.sum(weights * tl.load(stats_ptr + 2 * parts + 1, live, 0.0), 0)
    mixed = tl.load(parts_ptr + parts[:, None] * DIM + dims[None, :], live[:, None] & (dims < DIM)[None, :], 0.0)
    out = tl.sum(mixed * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out_ptr + head * DIM + dims, out.to(out_ptr.dtype.element_ty), dims < DIM)


@dataclass(frozen=True)
class _Tiling:
    rows: int
    keys: int
    columns: int
    warps: int
    stages: int
    splits: int
    owners: Tensor
    """The request of each tile."""


def _tile(batch: Batch, shape: AttentionShape, dtype: torch.dtype) -> _Tiling:
    columns = max(16, triton.next_power_of_2(shape.head_dim))
    # Tiles shrink as a head grows, to stay within the registers and the 99 KB of shared memory of the smallest GPUs.
    head_bytes = columns * dtype.itemsize
    rows = max(16, min(128 // dtype.itemsize, 16384 // head_bytes))
    keys = max(16, min(64, 8192 // head_bytes))
    group = shape.heads // shape.kv_heads
    folded, requests = len(batch.ids) * group, len(batch.starts) - 1
    # Request r's tiles begin at starts[r] * group // rows + r: enough room for any lengths, with some tiles left idle.
    device = batch.starts.device
    firsts = batch.starts[:-1] * group // rows + torch.arange(requests, device=device)
    owners = torch.searchsorted(firsts, torch.arange(folded // rows + requests, device=device), right=True) - 1
    wanted = _PROGRAMS // (triton.cdiv(folded, rows) * shape.kv_heads)
    splits = max(1, min(wanted, batch.max_keys // _KEYS_PER_SPLIT, _MAX_SPLITS))
    return _Tiling(rows, keys, columns, 4 if head_bytes <= 256 else 8, 2 if head_bytes <= 1024 else 1, splits, owners)


class TritonAttention(Attention):
    def __init__(self, batch: Batch, pool: Pool) -> None:
        self._batch = batch
        self._pool = pool
        self._table = batch.page_table.contiguous()
        self._tilings = {shape: _tile(batch, shape, pool.dtype) for shape in dict.fromkeys(pool.shapes)}

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None = None) -> Tensor:
        pool = self._pool
        return rotate_and_store(
            qkv, pool.shapes[layer], rotation, norms, self._batch.slots, pool.layers[layer], self._scales(layer)
        )

    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        batch, shape, pool = self._batch, self._pool.shapes[layer], self._pool.layers[layer]
        tiling = self._tilings[shape]
        heads = len(queries) * shape.heads
        parts = out = queries.new_empty(len(queries), shape.heads * shape.head_dim)
        stats = None
        if tiling.splits > 1:
            parts = queries.new_empty(heads, tiling.splits, shape.head_dim, dtype=torch.float32)
            stats = parts.new_empty(heads, tiling.splits, 2)
        _attend[(len(tiling.owners), shape.kv_heads, tiling.splits)](
            queries,
            pool,
            self._scales(layer),
            tiling.owners,
            batch.starts,
            self._table,
            batch.see,
            batch.anchors,
            batch.hidden,
            parts,
            stats,
            self._table.shape[1],
            pool.shape[2],
            tiling.splits,
            shape.scale * math.log2(math.e),
            KV_HEADS=shape.kv_heads,
            GROUP=shape.heads // shape.kv_heads,
            DIM=shape.head_dim,
            PAGE=batch.page_size,
            WINDOW=shape.window,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            COLUMNS=tiling.columns,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
        )
        if stats is not None:
            _merge[(heads,)](
                parts, stats, out, tiling.splits, shape.head_dim, _MAX_SPLITS, tiling.columns, enable_fp_fusion=True
            )
        return out.index_select(0, batch.rows) if wanted_only else out

    def _scales(self, layer: int) -> Tensor | None:
        return self._pool.scales[layer] if self._pool.scales else None
