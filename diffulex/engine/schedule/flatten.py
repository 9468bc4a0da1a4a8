"""Lays the spans of a model call side by side as one batch."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from diffulex.engine.run.runner import Runner
from diffulex.engine.run.soft import add_soft_inputs
from diffulex.engine.schedule.span import Span
from diffulex.kernels.batch import Batch, Indices
from diffulex.models.adapters import OWN


def flatten(spans: dict[Span, "array[int]"], page_size: int, scratch_page: int, runner: Runner) -> Batch:
    """Each span comes with its request's pages, and after its parent."""
    ids, see, scattered = array("q"), array("q"), dict[int, Sequence[int]]()
    predicted, unstored, sizes = list[int](), list[int](), list[int]()
    tables, padding = array("q"), array("q", [scratch_page]) * max(map(len, spans.values()))
    for span, pages in spans.items():
        rows, inputs, first = span.rows, span.inputs, len(ids)
        if isinstance(rows, range):
            ids += inputs.ids[rows.start : rows.stop]
            see += inputs.see[rows.start : rows.stop]
            if span.stored is not rows:
                unstored += range(first, len(ids) - len(span.stored))
            predicted += span.predict
            offset = first - rows.start - span.shift
        else:
            ids.extend(inputs.ids[row] for row in rows)
            see.extend(inputs.see[row] for row in rows)
            index = {row: first + count for count, row in enumerate(rows)}
            unstored += [index[row] for row in index.keys() - span.stored]
            predicted += [index[max(0, position - span.shift)] for position in span.predict]
            offset, scattered[first] = 0, rows
        tables += pages
        tables += padding[len(pages) :]
        anchor = span.forward.end if span.forward.anchor is None else span.forward.anchor
        sizes += first, len(rows), rows[0], len(span.predict), offset, anchor
    firsts, lengths, lowest, counts, offsets, anchors = np.array(sizes, np.int64).reshape(len(spans), -1).T
    owner = np.repeat(np.arange(len(spans)), lengths)
    positions = np.arange(len(ids)) + (lowest - firsts)[owner]
    for first, rows in scattered.items():
        positions[first : first + len(rows)] = rows
    table, scratch_slot = np.frombuffer(tables, np.int64).reshape(len(spans), -1), scratch_page * page_size
    if any(span.parent is not None for span in spans):
        table, page_size = _table_of_slots(list(spans), table, page_size), 1
    columns = positions // page_size
    slots = (table[owner, columns] - columns) * page_size + positions
    slots[unstored] = scratch_slot
    key_bounds = np.frombuffer(see, np.int64)
    wanted = np.fromiter(predicted, np.int64, len(predicted)) + np.repeat(offsets, counts)
    batch = Batch(
        ids=torch.from_numpy(np.frombuffer(ids, np.int64)),
        positions=torch.from_numpy(positions),
        slots=torch.from_numpy(slots),
        see=torch.from_numpy(key_bounds),
        anchors=torch.from_numpy(np.minimum(positions, anchors[owner])),
        starts=torch.from_numpy(np.append(firsts, len(ids))),
        page_table=torch.from_numpy(table),
        wanted=torch.from_numpy(np.maximum(wanted, np.repeat(firsts, counts))),  # position 0 has no row before it
        page_size=page_size,
        max_keys=int(key_bounds.max()),
    )
    _add_unusual_rows(batch, list(spans), firsts.tolist())
    if runner.slots:
        _add_adapters(batch, list(spans))
    add_soft_inputs(batch, list(spans), firsts.tolist(), runner)
    return batch


def slots_of(pages: Indices, page_size: int) -> Indices:
    """The slots of these pages, in order along the last axis."""
    return (pages[..., None] * page_size + np.arange(page_size)).reshape(*pages.shape[:-1], -1)


def _table_of_slots(spans: list[Span], pages: Indices, page_size: int) -> Indices:
    table, index = slots_of(pages, page_size), {span: count for count, span in enumerate(spans)}
    for span, own in zip(spans, table, strict=True):
        if span.parent is not None:
            own[:] = table[index[span.parent]]
            own[np.asarray(span.stored, np.int64)] = span.slots
    return table


def _add_unusual_rows(batch: Batch, spans: list[Span], firsts: list[int]) -> None:
    found = [
        (first + count, *span.inputs.unusual[row])
        for span, first in zip(spans, firsts, strict=True)
        if span.inputs.unusual
        for count, row in enumerate(span.rows)
        if row in span.inputs.unusual
    ]
    if found:
        rows, position_ids, hidden = torch.tensor(found).T
        batch.positions = batch.positions.index_put((rows,), position_ids)
        if (hidden >= 0).any():
            batch.blind = torch.full_like(batch.ids, -1).index_put_((rows,), hidden)


def _add_adapters(batch: Batch, spans: list[Span]) -> None:
    slots = array("q")
    for span in spans:
        rows, own = span.rows, span.inputs.adapters
        if not own:
            slots += array("q", [OWN]) * len(rows)
        else:
            slots.extend(own[rows.start : rows.stop] if isinstance(rows, range) else (own[row] for row in rows))
    if slots.count(OWN) < len(slots):
        batch.adapters = torch.from_numpy(np.frombuffer(slots, np.int64))
