"""Turns a batch into a few dense attention calls, once for all layers of one shape.

A piece is some rows of one request, with the range of keys that they read. A large piece gets a call of its own, and
reads neighbouring pages in place. Small pieces cost less than a call does, so those of like size are padded to share
one. Padding repeats a piece's last row and last key, and so never touches a slot that might hold NaN.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diffulex.kernels.batch import Batch, Indices
from diffulex.kernels.pool import AttentionShape, Pool

_PIECE_ROWS = 256
"""Cutting a long span bounds its mask, and spares its early rows the keys that they can't see."""
_SMALL_KEYS = 2**15
_SMALL_PRODUCTS = 2**21
"""A piece is small below this many key elements to gather, and this many multiplications for its scores."""
_PIECES_PER_CALL = 32


@dataclass(frozen=True)
class DenseCall:
    pieces: int
    rows: slice | Tensor
    """[pieces * queries] Rows of the batch."""
    keys: slice | Tensor
    """Slots to read in place, or [2 * pieces * kv_heads * keys] head vectors to gather from a layer."""
    mask: Tensor | None
    """[pieces, 1, queries, keys], 0 or -inf. None if every query sees every key."""


@dataclass(frozen=True)
class AttentionPlan:
    calls: list[DenseCall]
    order: Tensor | None
    """Where each result lies among the calls' outputs. None if they are the results already."""


def as_slice(indices: Indices) -> slice | None:
    """The indices as a slice, if they count up by one."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (indices[1:] - indices[:-1] == 1).all() else None


def plan_attention(batch: Batch, pool: Pool, shape: AttentionShape, wanted_only: bool) -> AttentionPlan:
    results = batch.wanted.numpy(force=True) if wanted_only else np.arange(len(batch.see))
    if not len(results):
        return AttentionPlan([], None)
    pieces = _Pieces(batch, shape, np.unique(results))
    calls, done = [], 0
    place = np.empty(len(batch.see), np.int64)
    for members in pieces.groups():
        call, rows = pieces.call(members, pool)
        # Any copy of a repeated row will do.
        place[rows] = np.arange(done, done + len(rows))
        done += len(rows)
        calls.append(call)
    order = place[results]
    return AttentionPlan(calls, None if as_slice(order) == slice(0, done) else torch.from_numpy(order).to(pool.device))


class _Pieces:
    """Piece i is rows[first[i]] to rows[last[i]] of request owner[i], and reads the keys from low[i] to high[i]."""

    def __init__(self, batch: Batch, shape: AttentionShape, rows: Indices) -> None:
        self.shape = shape
        self.rows = rows
        self.batch = batch
        self.see = batch.see.numpy(force=True)[rows]
        self.floor = batch.floors(shape.window)[rows]
        self.blind = None if batch.blind is None else batch.blind.numpy(force=True)[rows]
        owners = batch.owners(rows)
        self.first = np.flatnonzero((np.arange(len(rows)) - owners.searchsorted(owners)) % _PIECE_ROWS == 0)
        self.last = np.append(self.first[1:], len(rows)) - 1
        self.owner = owners[self.first]
        self.low = np.minimum.reduceat(self.floor, self.first)
        self.high = np.maximum.reduceat(self.see, self.first)

    def groups(self) -> list[list[int]]:
        """The pieces of each call."""
        shape, alone, alike = self.shape, [], defaultdict(list)
        sizes = zip((self.last - self.first + 1).tolist(), (self.high - self.low).tolist(), strict=True)
        for piece, (queries, keys) in enumerate(sizes):
            elements = keys * shape.head_dim
            if elements * shape.kv_heads < _SMALL_KEYS and elements * queries * shape.heads < _SMALL_PRODUCTS:
                alike[(queries - 1).bit_length(), (keys - 1).bit_length()].append(piece)
            else:
                alone.append([piece])
        step = _PIECES_PER_CALL
        return alone + [group[at : at + step] for group in alike.values() for at in range(0, len(group), step)]

    def call(self, members: list[int], pool: Pool) -> tuple[DenseCall, Indices]:
        """The call for these pieces, and the row of the batch behind each of its outputs."""
        first, last, low, high = (array[members, None] for array in (self.first, self.last, self.low, self.high))
        queries = np.minimum(first + np.arange((last - first).max() + 1), last)
        keys = low + np.arange((high - low).max())
        slots = self.batch.slots_at(self.owner[members, None], np.minimum(keys, high - 1))

        def tensor(array: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(array).to(pool.device)

        source: slice | Tensor | None = as_slice(slots[0]) if len(members) == 1 else None
        if source is None:
            heads = np.arange(2 * self.shape.kv_heads).reshape(2, 1, -1, 1)
            source = tensor((heads * (pool.num_pages + 1) * pool.page_size + slots[:, None]).ravel())
        see, floor, mask = self.see[queries], self.floor[queries], None
        if (see <= keys[:, -1:]).any() or (floor > low).any() or self.blind is not None:
            unseen = (keys[:, None] >= see[..., None]) | (keys[:, None] < floor[..., None])
            if self.blind is not None:
                unseen |= keys[:, None] == self.blind[queries][..., None]
            hidden = tensor(unseen)[:, None]
            mask = torch.zeros_like(hidden, dtype=pool.dtype).masked_fill_(hidden, -torch.inf)
        rows = self.rows[queries].ravel()
        return DenseCall(len(members), as_slice(rows) or tensor(rows), source, mask), rows
