"""A batch's soft inputs. The launches and copies that they take don't depend on how many requests have some."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffulex.engine.work import Soft
from diffulex.kernels.batch import upload

_BLENDED_ELEMENTS = 2**25
"""Of the embeddings that exist at once."""


def soft_inputs(soft: Soft, out: Tensor, blend: Callable[[Tensor, Tensor], None]) -> Tensor:
    """Fill the rows of `out` that have one. `blend` takes the host's table of blends, and `out`."""
    if soft.blends is not None:
        blend(torch.from_numpy(soft.blends), out)
    for rows, vectors in soft.vectors:
        out.index_copy_(0, upload(rows, out.device), upload(vectors.to(out.dtype), out.device))
    return out


def blend(embed: Callable[[Tensor], Tensor], table: Tensor, out: Tensor) -> None:
    size = max(1, _BLENDED_ELEMENTS // (table.shape[1] * out.shape[1]))
    for part, its in zip(upload(table, out.device).split(size), out.split(size), strict=True):
        ids, weights = part[..., 0].long(), part[..., 1:]
        vectors = embed(ids.flatten()).float().unflatten(0, ids.shape)
        mean = (weights * vectors).sum(1)
        norm = (weights * vectors.norm(dim=-1, keepdim=True)).sum(1)
        its.copy_(mean * norm / (mean.norm(dim=-1, keepdim=True) + 1e-6))
