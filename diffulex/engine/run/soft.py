"""A batch's soft inputs. The launches and copies that they take don't depend on how many requests have some."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from diffulex.engine.run.runner import Runner
from diffulex.engine.schedule.span import Span
from diffulex.kernels.batch import Batch

_BLENDED_ELEMENTS = 2**25
"""Of the embeddings that exist at once."""

Blend = Sequence[tuple[int, float]]


def add_soft_inputs(batch: Batch, spans: list[Span], firsts: list[int], runner: Runner) -> None:
    """`firsts` has each span's first row in the batch."""
    blends: dict[int, Blend] = {}
    given: dict[torch.device, tuple[list[int], list[Tensor]]] = {}
    for span, first in zip(spans, firsts, strict=True):
        if (embeds := span.forward.embeds) is None:
            continue
        row_of = dict(zip(span.rows, itertools.count(first)))
        if not isinstance(embeds.vectors, Tensor):
            pairs = zip(embeds.positions, embeds.vectors, strict=True)
            blends |= {row_of[position]: blend for position, blend in pairs if position in row_of}
        elif inside := [index for index, position in enumerate(embeds.positions) if position in row_of]:
            rows, vectors = given.setdefault(embeds.vectors.device, ([], []))
            rows += [row_of[embeds.positions[index]] for index in inside]
            vectors.append(embeds.vectors if len(inside) == len(embeds.positions) else embeds.vectors[inside])
    if not (blends or given):
        return
    hidden_size = runner.config.model.hidden_size
    batch.soft = soft = torch.zeros(len(batch.ids), hidden_size, dtype=runner.dtype, device=runner.device)
    batch.is_soft = torch.zeros(len(batch.ids), dtype=torch.bool)
    batch.is_soft[torch.tensor([*blends, *(row for rows, _ in given.values() for row in rows)])] = True

    def place(rows: list[int], vectors: Tensor) -> None:
        soft.index_copy_(0, runner.upload(torch.tensor(rows)), runner.upload(vectors.to(runner.dtype)))

    for rows, vectors in given.values():
        place(rows, torch.cat(vectors))
    if rows := [row for row, blend in blends.items() if blend]:
        width = max(map(len, blends.values()))
        size = max(1, _BLENDED_ELEMENTS // (width * hidden_size))
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            place(part, _blended([blends[row] for row in part], width, runner))


def _blended(blends: list[Blend], width: int, runner: Runner) -> Tensor:
    table = np.zeros((len(blends), width, 2))
    numbers = itertools.chain.from_iterable(itertools.chain.from_iterable(blends))
    table[np.arange(width) < np.array([*map(len, blends)])[:, None]] = np.fromiter(numbers, float).reshape(-1, 2)
    ids, weights = torch.from_numpy(table).unbind(2)
    vectors = runner.embed(ids.long().flatten()).float().unflatten(0, ids.shape)
    weights = runner.upload(weights.float())[..., None]
    blend = (weights * vectors).sum(1)
    norm = (weights * vectors.norm(dim=-1, keepdim=True)).sum(1)
    return blend * norm / (blend.norm(dim=-1, keepdim=True) + 1e-6)
