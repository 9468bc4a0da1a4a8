"""Reads hidden states and attention weights out of one forward, whichever kernels run it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffulex.engine.work import Ask, Seen
from diffulex.kernels import Attention, HeadNorms, Pool, Rotation
from diffulex.kernels.batch import Batch
from diffulex.models.decoder import Decoder

_SCORES = 2**24
"""Attention scores that are on the device at once."""


class Probe(Attention):
    """Stands between the model and its attention. No kernel keeps its weights, so they are worked out beside it."""

    def __init__(self, inner: Attention, model: Decoder, batch: Batch, pool: Pool, asks: Sequence[Ask]) -> None:
        """The batch is on the CPU."""
        self._inner, self._model, self._batch, self._pool = inner, model, batch, pool
        self.seen = [Seen({}, {}) for _ in asks]
        self._asks = list(zip(asks, self.seen, strict=True))

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None = None) -> Tensor:
        return self._inner.write(layer, qkv, rotation, norms)

    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        for ask, seen in self._asks:
            if layer in ask.attentions:
                seen.attentions[layer] = self._weights(layer, queries, ask)
        return self._inner.read(layer, queries, wanted_only=wanted_only)

    def entering(self, layer: int, x: Tensor, residual: Tensor | None) -> None:
        """Take the residual stream before this layer."""
        for ask, seen in self._asks:
            if layer in ask.hidden_states:
                rows = ask.rows.to(x.device)
                seen.hidden_states[layer] = (x[rows] if residual is None else x[rows] + residual[rows]).float().cpu()

    def leaving(self, normed: Tensor) -> None:
        """Take the model's output, for the rows of each ask in turn."""
        last = len(self._model.layers)
        for (ask, seen), own in zip(self._asks, normed.split([len(ask.rows) for ask, _ in self._asks]), strict=True):
            if last in ask.hidden_states:
                seen.hidden_states[last] = own.to("cpu", torch.float32, copy=True)

    def _weights(self, layer: int, queries: Tensor, ask: Ask) -> Tensor:
        batch, pool, shape = self._batch, self._pool, self._pool.shapes[layer]
        places = torch.arange(int(batch.see[ask.rows].max()))
        slots = torch.from_numpy(batch.slots_at(ask.span, places.numpy()))
        slots, floors = slots.to(pool.device), torch.from_numpy(batch.floors(shape.window))
        keys = pool.layers[layer][0][:, slots].float()
        if pool.scales:
            keys *= pool.scales[layer][0][:, slots, None]
        heads, parts = self._model.architecture.layers[layer].attention.heads, []
        for rows in ask.rows.split(max(1, _SCORES // (heads * len(places)))):
            blind = (places >= batch.see[rows, None]) | (places < floors[rows, None])
            if batch.blind is not None:
                blind |= places == batch.blind[rows, None]
            grouped = queries[rows.to(pool.device)].float().view(len(rows), shape.kv_heads, -1, shape.head_dim)
            scores = torch.einsum("rhgd,hkd->rkhg", grouped, keys).flatten(2).mul_(shape.scale)
            weights = scores.masked_fill_(blind.to(pool.device)[..., None], -torch.inf).softmax(1)
            parts.append(self._model.shard.join(weights.flatten(0, 1), heads).view(len(rows), -1, heads).cpu())
        return torch.cat(parts).permute(2, 0, 1)
