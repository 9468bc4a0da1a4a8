"""The layer stage that reads hidden states and attention weights out of a forward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffulex.engine.run.attention_weights import attention_weights
from diffulex.engine.work import Ask, Seen
from diffulex.kernels import Pool
from diffulex.kernels.batch import Batch, upload
from diffulex.models.decoder import Decoder


class Probe:
    def __init__(self, model: Decoder, batch: Batch, pool: Pool, asks: Sequence[Ask]) -> None:
        """The batch is on the device."""
        self._model, self._batch, self._pool = model, batch, pool
        self.seen = [Seen({}, {}) for _ in asks]
        placed = [
            ask._replace(rows=upload(ask.rows, pool.device), slots=upload(ask.slots, pool.device)) for ask in asks
        ]
        self._asks = list(zip(placed, self.seen, strict=True))

    def entering(self, layer: int, x: Tensor, residual: Tensor | None) -> None:
        """Take the residual stream before this layer."""
        for ask, seen in self._asks:
            if layer in ask.hidden_states:
                seen.hidden_states[layer] = _sent(x[ask.rows] if residual is None else x[ask.rows] + residual[ask.rows])

    def attending(self, layer: int, queries: Tensor) -> None:
        heads = self._model.architecture.layers[layer].attention.heads
        for ask, seen in self._asks:
            if layer in ask.attentions:
                own = attention_weights(self._batch, self._pool, layer, queries, ask.rows[None], ask.slots[None])[0]
                joined = self._model.shard.join(own.transpose(1, 2).flatten(0, 1), heads)
                seen.attentions[layer] = _sent(joined.view(len(own), -1, heads)).permute(2, 0, 1)

    def leaving(self, normed: Tensor) -> None:
        """Take the model's output, for the rows of each ask in turn."""
        last = len(self._model.layers)
        for (ask, seen), own in zip(self._asks, normed.split([len(ask.rows) for ask, _ in self._asks]), strict=True):
            if last in ask.hidden_states:
                seen.hidden_states[last] = _sent(own)


def _sent(tensor: Tensor) -> Tensor:
    """It has arrived on the host once the launch's ticket has been waited for."""
    return tensor.to("cpu", torch.float32, non_blocking=tensor.is_cuda, copy=True)
