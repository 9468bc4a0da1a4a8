"""Lays the spans of a launch side by side as one batch."""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffulex.engine.schedule.span import Span
from diffulex.engine.work import Soft
from diffulex.kernels.batch import Batch, Indices
from diffulex.models.adapters import OWN


def flatten(
    spans: list[Span], pages: "list[array[int]]", page_size: int, scratch_page: int
) -> tuple[Batch, Indices, Soft | None]:
    """Each span comes after its parent, and with its request's pages. Also gives where each prediction is listed.

    Plain spans, which most are, take no Python of their own. The others are laid out as if they were, and then mended.
    """
    lowest, lengths, unstored, shifts, anchors = _joined([span.shape for span in spans]).reshape(len(spans), -1).T
    counts = np.array([*map(len, predicted := [span.predict for span in spans])])
    starts, owner = np.append(0, lengths.cumsum()), np.repeat(np.arange(len(spans)), lengths)
    firsts, listed = starts[:-1], _joined(predicted)
    within = np.arange(starts[-1]) - firsts[owner]
    positions, is_stored = within + lowest[owner], within >= unstored[owner]
    # Position 0 has no row before it.
    wanted = np.maximum(listed - np.repeat(lowest + shifts, counts), 0) + np.repeat(firsts, counts)
    widths = np.array([*map(len, pages)])
    table = np.full((len(spans), widths.max()), scratch_page)
    table[np.arange(table.shape[1]) < widths[:, None]] = _joined(pages)

    others = [index for index, span in enumerate(spans) if not span.is_plain]
    unusual, scratch_slot = {spans[index]: int(firsts[index]) for index in others}, scratch_page * page_size
    for index, end in zip(others, counts.cumsum()[others].tolist(), strict=True):
        span, rows, its = spans[index], slice(*starts[index : index + 2]), slice(end - counts[index], end)
        if not isinstance(span.rows, range):
            positions[rows], is_stored[rows] = span.rows, np.isin(span.rows, span.stored)
            wanted[its] = rows.start + np.searchsorted(span.rows, listed[its] - span.shift)
        if span.draw:
            listed[its] = span.forward.listed
    mixed = _branch_off(spans, table, page_size) if any(span.parent for span in unusual) else []
    see, slots = _joined([span.see for span in spans]), np.full_like(positions, scratch_slot)
    batch = Batch(
        ids=torch.from_numpy(_joined([span.ids for span in spans])),
        positions=torch.from_numpy(positions),
        slots=torch.from_numpy(slots),
        see=torch.from_numpy(see),
        anchors=torch.from_numpy(np.minimum(positions, anchors[owner])),
        starts=torch.from_numpy(starts),
        page_table=torch.from_numpy(table),
        mixed=torch.from_numpy(np.stack(mixed)) if mixed else None,
        wanted=torch.from_numpy(wanted),
        page_size=page_size,
        max_keys=int(see.max()),
    )
    np.copyto(slots, batch.slots_at(owner, positions), where=is_stored)
    _add_turned_and_blind(batch, unusual)
    _add_adapters(batch, unusual)
    return batch, listed, _soft(batch, unusual)


def slots_of(pages: Indices, page_size: int) -> Indices:
    """The slots of these pages, in order along the last axis."""
    return (pages[..., None] * page_size + np.arange(page_size)).reshape(*pages.shape[:-1], -1)


def _joined(buffers: Iterable[Any]) -> Indices:
    return np.frombuffer(bytearray().join(buffers), np.int64)


def _branch_off(spans: list[Span], table: Indices, page_size: int) -> list[Indices]:
    """Give each branch its parent's row of the table, with its own slots mixed in. Gives the rows of `Batch.mixed`."""
    index, mixed = {span: count for count, span in enumerate(spans)}, list[Indices]()
    for span, own in zip(spans, table, strict=True):
        if span.parent is None:
            continue
        own[:] = table[index[span.parent]]
        columns, offsets = np.divmod(np.asarray(span.stored, np.int64), page_size)
        for column in np.unique(columns):
            page = own[column]
            slots = mixed[~page].copy() if page < 0 else page * page_size + np.arange(page_size)
            slots[offsets[columns == column]] = span.slots[columns == column]
            own[column] = ~len(mixed)
            mixed.append(slots)
    return mixed


def _add_turned_and_blind(batch: Batch, firsts: dict[Span, int]) -> None:
    found = [
        (index, *span.inputs.unusual[row])
        for span, first in firsts.items()
        if span.inputs.unusual
        for index, row in enumerate(span.rows, first)
        if row in span.inputs.unusual
    ]
    if found:
        rows, position_ids, blind = torch.tensor(found).T
        batch.positions = batch.positions.index_put((rows,), position_ids)
        if (blind >= 0).any():
            batch.blind = torch.full_like(batch.ids, -1).index_put_((rows,), blind)


def _add_adapters(batch: Batch, firsts: dict[Span, int]) -> None:
    if switching := [span for span in firsts if span.inputs.adapters]:
        slots = np.full(len(batch.ids), OWN)
        for span in switching:
            slots[firsts[span] : firsts[span] + len(span.rows)] = span.share_of(span.inputs.adapters)
        batch.adapters = torch.from_numpy(slots) if (slots != OWN).any() else None


def _soft(batch: Batch, firsts: dict[Span, int]) -> Soft | None:
    blends: dict[int, Sequence[tuple[int, float]]] = {}
    given: dict[torch.device, tuple[list[int], list[Tensor]]] = {}
    for span, first in firsts.items():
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
        return None
    batch.is_soft = torch.zeros(len(batch.ids), dtype=torch.bool)
    batch.is_soft[torch.tensor([*blends, *(row for rows, _ in given.values() for row in rows)])] = True
    table = None
    if blends:
        widths = np.zeros(len(batch.ids), np.int64)
        widths[[*blends]] = [*map(len, blends.values())]
        table = np.zeros((len(widths), max(1, widths.max()), 2), np.float32)
        pairs_in_order = [pair for row in sorted(blends) for pair in blends[row]]
        table[np.arange(table.shape[1]) < widths[:, None]] = np.array(pairs_in_order, np.float32).reshape(-1, 2)
    return Soft(table, [(torch.tensor(rows), torch.cat(vectors)) for rows, vectors in given.values()])
