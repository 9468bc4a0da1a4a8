"""One forward's calls into `store` and `attend`."""

import numpy as np
import torch
from torch import Tensor

from diffulex.kernels.batch import Batch
from diffulex.kernels.cpu.library import Library
from diffulex.kernels.ops import Attention, HeadNorms, Rotation
from diffulex.kernels.pool import AttentionShape, Pool


class CAttention(Attention):
    def __init__(self, batch: Batch, pool: Pool, library: Library) -> None:
        self._batch = batch
        self._pool = pool
        self._library = library
        self._plans: dict[tuple[AttentionShape, bool], tuple[Tensor, Tensor, Tensor]] = {}

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None = None) -> Tensor:
        shape, stored, (rows, given) = self._pool.shapes[layer], self._pool.layers[layer], qkv.shape
        queries = qkv.new_empty(rows, shape.heads, shape.head_dim)
        self._library.call(
            "store",
            *(queries, stored, qkv.contiguous(), self._batch.slots, rotation.cos, rotation.sin),
            *((norms.q_weight, norms.k_weight) if norms else (None, None)),
            *(rows, shape.heads, shape.kv_heads, given // shape.head_dim, shape.head_dim),
            *(rotation.cos.shape[-1] // 2, stored.shape[2]),
            *((norms.values, float(norms.eps)) if norms else (False, 0.0)),
        )
        return queries

    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        shape, stored, batch = self._pool.shapes[layer], self._pool.layers[layer], self._batch
        if (plan := self._plans.get((shape, wanted_only))) is None:
            plan = self._plans[shape, wanted_only] = self._plan(shape, wanted_only)
        rows, floors, tiles = plan
        out = queries.new_empty(rows.shape[0], shape.heads * shape.head_dim)
        self._library.call(
            "attend",
            *(out, queries.contiguous(), stored, batch.page_table, rows, floors, batch.see, batch.hidden),
            *(tiles, tiles.shape[0]),
            *(shape.heads, shape.kv_heads, shape.head_dim),
            *(stored.shape[2], batch.page_table.shape[1], batch.page_size, float(shape.scale)),
        )
        return out

    def _plan(self, shape: AttentionShape, wanted_only: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The rows to give, every row's first key, and the tiles: each run of one request's rows, cut into lanes."""
        batch, width = self._batch, self._library.width
        rows = batch.rows.numpy() if wanted_only else np.arange(len(batch.see))
        owners = np.repeat(batch.owners(rows), shape.heads // shape.kv_heads)
        lanes = np.arange(len(owners))
        run_starts = np.maximum.accumulate(np.where(np.diff(owners, prepend=-1) != 0, lanes, 0))
        firsts = np.flatnonzero((lanes - run_starts) % width == 0)
        tiles = np.stack([owners[firsts], firsts, np.diff(firsts, append=len(lanes))], 1)
        return torch.from_numpy(rows), torch.from_numpy(batch.floors(shape.window)), torch.from_numpy(tiles)
