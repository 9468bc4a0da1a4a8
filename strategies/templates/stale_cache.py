"""Approximate caches: a full forward now and then, and narrower ones against the K/V that it left."""

import dataclasses
from abc import abstractmethod
from collections import abc
from dataclasses import dataclass
from typing import Any

from diffulex import Forward, Need, Prediction, Sequence, Wants

from .blocks import Block, Blocks, Blockwise


@dataclass(frozen=True, kw_only=True)
class StaleCache(Blockwise):
    """Goes before `MultiBlock` or `Canvas` among the bases. Their plan is the refresh.

    Stale K/V can't be rebuilt from the current tokens. So the block's notes hold the tokens that the last refresh saw,
    and those of each partial forward since. After a preemption these are replayed, predicting nothing.
    """

    @abstractmethod
    def partial(self, seq: Sequence, block: Block) -> abc.Sequence[int] | None:
        """The positions that this step recomputes, or None for a refresh. A block's first step is a refresh.

        They are a range, or a list in rising order.
        """

    def refresh(self, seq: Sequence, state: Blocks) -> Forward:
        """The forward that computes everything. Partial forwards are cut from it."""
        return super().plan(seq, state)  # type: ignore[safe-super]

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        refresh, block = self.refresh(seq, state), state.blocks[-1]
        if (rows := self.partial(seq, block)) is None:
            return refresh
        if not (lost := block.notes.get("lost")):
            return _cut(refresh, rows, refresh.predict, None)
        rows, written = block.notes["history"][-lost]
        tokens = seq.tokens[: block.notes["from"]] + written + seq.tokens[block.notes["from"] + len(written) :]
        if rows is None:
            return dataclasses.replace(refresh, predict=(), tokens=tokens[: refresh.end], **_ONLY_KV)
        return dataclasses.replace(_cut(refresh, rows, (), tokens), **_ONLY_KV)

    def apply(self, seq: Sequence, state: Blocks, prediction: Prediction) -> None:
        block = state.blocks[-1]
        notes, rows = block.notes, self.partial(seq, block)
        if rows is None:
            notes.update({"history": [], "lost": 0, "from": state.active[0].start})
        elif notes["lost"]:
            notes["lost"] -= 1
            state.mark_stored()
            return
        else:
            _drop_overwritten(notes["history"], rows)
        notes["history"].append((rows, seq.tokens[notes["from"] :]))
        super().apply(seq, state, prediction)

    def preempt(self, seq: Sequence, state: Blocks) -> None:
        super().preempt(seq, state)
        block = state.blocks[-1]
        if (rows := self.partial(seq, block)) is not None:
            _drop_overwritten(block.notes["history"], rows)
            block.notes["lost"] = len(block.notes["history"])

    def needs(self) -> set[Need]:
        return {"stale"}


_ONLY_KV: dict[str, Any] = {"wants": Wants(), "hook": None, "branches": ()}


def _cut(refresh: Forward, rows: abc.Sequence[int], predict: abc.Sequence[int], tokens: list[int] | None) -> Forward:
    start, end, turned_as = rows[0], rows[-1] + 1, refresh.position_ids
    return Forward(
        start,
        end,
        refresh.end,
        predict,
        refresh.final,
        tokens and tokens[start:end],
        wants=refresh.wants,
        rows=None if len(rows) == end - start else rows,
        position_ids=turned_as and turned_as[start - refresh.start : end - refresh.start],
        hook=refresh.hook,
    )


def _drop_overwritten(history: list[tuple[abc.Sequence[int] | None, list[int]]], rows: abc.Sequence[int]) -> None:
    """A partial forward whose rows the next one all computes again leaves nothing behind."""
    while (last := history[-1][0]) is not None and (last == rows or set(last) <= set(rows)):
        history.pop()
