"""The rows that one forward of one request puts into a batch."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from diffulex.contract.strategy import Forward
from diffulex.engine.work import AdapterSlots
from diffulex.kernels.batch import Indices
from diffulex.samplers.sampler import Draw

_NO_SLOTS = np.zeros(0, np.int64)
SHAPE = struct.Struct("5q")
"""A span's first position, its rows, how many of the first ones store nothing, its shift, and its anchor."""


@dataclass(slots=True)
class Inputs:
    """What each position was last fed. A row that runs again only to be predicted from takes its input here."""

    ids: "array[int]" = field(default_factory=lambda: array("q"))
    see: "array[int]" = field(default_factory=lambda: array("q"))
    unusual: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The position id and the blind key (or -1) of the few rows that have either."""
    adapters: "array[int]" = field(default_factory=lambda: array("q"))
    """The slots. It stays empty for a request that has no adapter to switch."""

    def copy(self) -> "Inputs":
        return Inputs(self.ids[:], self.see[:], dict(self.unusual), self.adapters[:])

    def feed(self, forward: Forward, ids: "array[int]", see: "array[int]", first: int, slots: AdapterSlots) -> None:
        """Take the forward's inputs from position `first` on."""
        start, end, rows = forward.start, forward.end, forward.rows
        if rows is None:
            self.ids[first:end], self.see[first:end] = ids[first - start :], see[first - start :]
        else:
            for row in rows_from(forward, first):
                self.ids[row : row + 1] = ids[row - start : row - start + 1]
                self.see[row : row + 1] = see[row - start : row - start + 1]
        if slots.on or slots.off:
            slot = array("q", [slots.on if forward.adapter else slots.off])
            for run in [range(first, end)] if rows is None else (range(r, r + 1) for r in rows_from(forward, first)):
                self.adapters[run.start : run.stop] = slot * len(run)
        if self.unusual or forward.position_ids is not None or forward.hide:
            for row in rows_from(forward, first):
                turned_as = row if forward.position_ids is None else forward.position_ids[row - start]
                self.unusual[row] = turned_as, (forward.hide or {}).get(row, -1)
                if self.unusual[row] == (row, -1):
                    del self.unusual[row]


def shift_of(forward: Forward, default: int) -> int:
    """Position p is predicted by row p minus this."""
    return default if forward.alignment is None else int(forward.alignment == "shift")


def rows_from(forward: Forward, first: int, end: int | None = None) -> Sequence[int]:
    """The positions in this range that the forward computes."""
    within = range(first, forward.end if end is None else end)
    return within if forward.rows is None else [row for row in forward.rows if row in within]


class Span:
    """To the kernels it is one request, with a table of its own. A plan that repeats keeps its span."""

    __slots__ = (
        "draw",
        "forward",
        "ids",
        "inputs",
        "is_plain",
        "parent",
        "predict",
        "rows",
        "see",
        "shape",
        "shift",
        "slots",
        "stored",
    )

    def __init__(
        self,
        forward: Forward,
        inputs: Inputs,
        stored: Sequence[int],
        rows: Sequence[int],
        draw: Draw | None = None,
        shift: int = 0,
        parent: "Span | None" = None,
    ) -> None:
        self.forward, self.inputs, self.shift = forward, inputs, shift
        self.stored = stored
        """The positions whose K/V it writes."""
        self.rows = rows
        """The positions that run. Those that aren't stored have their K/V already, but a prediction needs them.

        That is how a shifted model reads the row before its span, be it in a stored block or in a prefix-cache hit. It
        is also how a model that routes by block gets all of a block in which a hit ends.
        """
        self.draw = draw
        """None if it predicts nothing."""
        self.predict = array("q", forward.predict if draw else ())
        self.parent = parent
        """For a branch or a guess: whose K/V it sees around its own."""
        self.slots: Indices = _NO_SLOTS
        """With a parent: the private slots of `stored`."""
        self.ids, self.see = self.share_of(inputs.ids), self.share_of(inputs.see)
        anchor = forward.end if forward.anchor is None else forward.anchor
        self.shape = SHAPE.pack(rows[0], count := len(rows), count - len(stored), shift, anchor)
        self.is_plain = type(rows) is range and not (
            parent or inputs.unusual or inputs.adapters or forward.embeds or forward.predict_as is not None
        )
        """`ids`, `see`, `predict` and `shape` say all about it."""

    @classmethod
    def of(
        cls,
        forward: Forward,
        inputs: Inputs,
        first: int,
        draw: Draw | None,
        shift: int,
        block: int,
        parent: "Span | None",
    ) -> "Span":
        """All that is left of the forward, if the positions below `first` are not to be stored."""
        predict, shift = forward.predict, shift_of(forward, shift)
        stored = rows = rows_from(forward, first)
        if forward.rows is None:
            lowest = min(predict) - shift if predict else forward.end - 1
            if lowest < first or block > 1:
                rows = range(max(0, min(first, lowest)) // block * block, forward.end)
        else:
            rows = sorted({*stored, *(max(0, position - shift) for position in predict)}) or list(forward.rows[-1:])
        return cls(forward, inputs, stored, rows, draw, shift, parent)

    def share_of(self, values: "array[int]") -> "array[int]":
        """Those of its rows, out of a value for each position."""
        rows = self.rows
        return values[rows.start : rows.stop] if type(rows) is range else array("q", [values[row] for row in rows])

    def covers(self, other: "Span") -> bool:
        """Whether it overwrites all that the other stored."""
        return all(position in self.stored for position in other.stored)
