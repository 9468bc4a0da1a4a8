"""`Ops.route` as its definition reads."""

import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.kernels.linear import Routing


def route(logits: Tensor, routing: Routing, bias: Tensor | None, gains: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = logits.float().sigmoid() if routing.sigmoid else logits.softmax(-1, dtype=torch.float32)
    allowed = scores if bias is None else scores + bias
    if routing.groups:
        allowed = _of_best_groups(allowed, *routing.groups)
    if routing.blocks:
        allowed = _of_block(allowed, *routing.blocks)
    chosen = allowed.topk(routing.picks).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    weights = weights * routing.scale
    return chosen, weights if gains is None else weights * gains[chosen]


def _of_best_groups(scores: Tensor, groups: int, kept: int) -> Tensor:
    grouped = scores.unflatten(1, (groups, -1))
    return (grouped + _barrier(grouped.topk(2).values.sum(-1), kept)[..., None]).flatten(1)


def _of_block(scores: Tensor, size: int, kept: int) -> Tensor:
    rows, count = scores.shape
    blocks = F.pad(scores, (0, 0, 0, -rows % size), value=-torch.inf).view(-1, size, count)
    return (blocks + _barrier(blocks.amax(1), kept)[:, None]).flatten(0, 1)[:rows]


def _barrier(scores: Tensor, kept: int) -> Tensor:
    """Rules out all but each row's best when it is added. A biased score can be negative, so zeroing would not."""
    return torch.full_like(scores, -torch.inf).scatter_(1, scores.topk(kept).indices, 0.0)
