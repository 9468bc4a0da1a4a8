"""No kernel keeps its attention weights, so whoever needs them works them out beside it."""

import torch
from torch import Tensor

from diffulex.kernels import Pool
from diffulex.kernels.batch import Batch

_SCORES = 2**25
"""Attention scores that are on the device at once."""


def attention_weights(
    batch: Batch, pool: Pool, layer: int, queries: Tensor, rows: Tensor, slots: Tensor, summed: bool = False
) -> Tensor:
    """[requests, rows, this rank's heads, keys] in float32, or their sum over those heads.

    `rows` is [requests, rows] of the batch, and `slots` is [requests, keys], with each request's from position 0 on.
    """
    shape, places, parts = pool.shapes[layer], torch.arange(slots.shape[1], device=slots.device), []
    keys = pool.read(layer, 0, slots).permute(1, 0, 3, 2)
    for some in rows.split(max(1, _SCORES // (slots.numel() * shape.heads)), 1):
        see = batch.see[some, None]
        unseen = places >= see
        if shape.window is not None:
            unseen |= places < torch.minimum(batch.anchors[some, None] - shape.window + 1, see - 1)
        if batch.blind is not None:
            unseen |= places == batch.blind[some, None]
        grouped = (queries[some].float() * shape.scale).unflatten(2, (shape.kv_heads, -1)).permute(0, 2, 3, 1, 4)
        scores = (grouped.flatten(2, 3) @ keys).view(len(some), shape.heads, *unseen.shape[1:])
        weights = scores.masked_fill_(unseen[:, None], -torch.inf).softmax(-1)
        parts.append(weights.sum(1) if summed else weights.transpose(1, 2))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
