"""PyTorch's variable-length attention, which is FlashAttention, for requests whose rows all see the same keys.

It takes no pages of our size, so the keys are gathered, and the host must know their number. No graph can do that, so
it is a candidate only for forwards that are too large for one.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from diffulex.kernels.batch import Batch, upload
from diffulex.kernels.gpu.attention import TritonAttention
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.pool import Pool


def suits(pool: Pool, card: Card) -> bool:
    is_plain = all(shape.window is None and shape.head_dim in (64, 128, 256) for shape in pool.shapes)
    return is_plain and not pool.scales and pool.dtype != torch.float32 and card.capability >= 80


class VarlenAttention(TritonAttention):
    """Any other batch is left to our kernel."""

    def __init__(self, batch: Batch, pool: Pool, card: Card) -> None:
        super().__init__(batch, pool, card)
        see, starts = batch.see.numpy(force=True), batch.starts.numpy(force=True)
        counts, keys = np.diff(starts), see[starts[:-1].clip(max=len(see) - 1)]
        self._slots: Tensor | None = None
        if batch.blind is None and counts.all() and (see == keys.repeat(counts)).all():
            owners, firsts = np.arange(len(keys)).repeat(keys), np.concatenate([[0], keys.cumsum()])
            slots = batch.slots_at(owners, np.arange(len(owners)) - firsts[owners])
            self._slots = upload(slots, pool.device)
            self._starts, self._firsts = batch.starts.int(), upload(torch.from_numpy(firsts).int(), pool.device)
            self._most_rows, self._most_keys = int(counts.max()), int(keys.max())

    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        if self._slots is None:
            return super().read(layer, queries, wanted_only=wanted_only)
        shape = self._pool.shapes[layer]
        group = shape.heads // shape.kv_heads
        k, v = self._pool.layers[layer].index_select(2, self._slots).transpose(1, 2)
        # The query heads that share a K/V head become rows.
        q = queries.view(len(queries), shape.kv_heads, group, -1).transpose(1, 2).flatten(0, 1)
        sizes = self._starts * group, self._firsts, self._most_rows * group, self._most_keys
        out = varlen.varlen_attn(q, k, v, *sizes, scale=shape.scale)
        assert isinstance(out, Tensor)
        out = out.unflatten(0, (-1, group)).transpose(1, 2).flatten(1)
        return out.index_select(0, self._batch.wanted) if wanted_only else out
