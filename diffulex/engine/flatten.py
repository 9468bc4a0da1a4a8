"""Lays the pieces of a step side by side as one batch."""

from array import array

import numpy as np
import torch

from diffulex.engine.request import Piece
from diffulex.engine.runner import Runner
from diffulex.kernels.batch import Batch


def flatten(pieces: list[Piece], page_size: int, scratch_page: int, shift: int, runner: Runner) -> Batch:
    ids, see, predicted, spans = array("q"), array("q"), list[int](), []
    tables, padding = array("q"), array("q", [scratch_page]) * max(len(piece.request.pages) for piece in pieces)
    for piece in pieces:
        request, forward = piece.request, piece.forward
        row_of_zero = len(ids) - piece.start
        ids += request.ids[piece.start : piece.end]
        see += request.see[piece.start : piece.end]
        tables += request.pages
        tables += padding[len(request.pages) :]
        predict = forward.predict if piece.is_last else ()
        predicted += predict
        anchor = piece.end if forward.anchor is None else forward.anchor
        spans.append((piece.size, len(predict), row_of_zero, piece.store_from, anchor))
    sizes, counts, rows_of_zero, store_from, anchors = np.array(spans, np.int64).T
    page_table = np.frombuffer(tables, np.int64).reshape(len(pieces), -1)
    owner = np.repeat(np.arange(len(pieces)), sizes)
    positions = np.arange(len(ids)) - rows_of_zero[owner]
    pages = np.where(positions < store_from[owner], scratch_page, page_table[owner, positions // page_size])
    key_bounds = np.frombuffer(see, np.int64)
    batch = Batch(
        ids=torch.from_numpy(np.frombuffer(ids, np.int64)),
        positions=torch.from_numpy(positions),
        slots=torch.from_numpy(pages * page_size + positions % page_size),
        see=torch.from_numpy(key_bounds),
        anchors=torch.from_numpy(np.minimum(positions, anchors[owner])),
        starts=torch.from_numpy(np.concatenate(([0], sizes.cumsum()))),
        page_table=torch.from_numpy(page_table),
        rows=torch.from_numpy(np.array(predicted, np.int64) + np.repeat(rows_of_zero - shift, counts)),
        page_size=page_size,
        max_keys=int(key_bounds.max()),
    )
    _add_soft_inputs(batch, pieces, rows_of_zero.tolist(), runner)
    return batch


def _add_soft_inputs(batch: Batch, pieces: list[Piece], rows_of_zero: list[int], runner: Runner) -> None:
    rows, vectors = [], []
    for piece, row_of_zero in zip(pieces, rows_of_zero, strict=True):
        if (embeds := piece.forward.embeds) is not None:
            inside = [i for i, position in enumerate(embeds.positions) if piece.start <= position < piece.end]
            rows += [row_of_zero + embeds.positions[i] for i in inside]
            chosen = embeds.vectors if len(inside) == len(embeds.positions) else embeds.vectors[inside]
            vectors.append(chosen.to(runner.device, runner.dtype))
    if rows:
        index, stacked = torch.tensor(rows), torch.cat(vectors)
        batch.soft = stacked.new_zeros(len(batch.ids), stacked.shape[1]).index_copy_(
            0, index.to(runner.device), stacked
        )
        batch.is_soft = torch.zeros(len(batch.ids), dtype=torch.bool).index_fill_(0, index, True)
