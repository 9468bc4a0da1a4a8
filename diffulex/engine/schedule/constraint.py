"""The host's side of `structured_outputs`: what a step's candidates must fit between.

It counts in offsets into the answer. A set of states is an array of booleans.
"""

import bisect
import copy

import numpy as np

from diffulex.contract.errors import StrategyError, UsageError
from diffulex.contract.sequence import Sequence
from diffulex.contract.strategy import Forward
from diffulex.engine.work import Chain
from diffulex.text.automaton import END, ENDING, START, Automaton

_BROKEN = "It wrote tokens that no match of structured_outputs has. Only a step's own candidates are sure to fit."


class Constraint:
    """It never changes, so a guess can share its request's."""

    def __init__(self, automaton: Automaton, seq: Sequence, rewrites: bool) -> None:
        self._automaton, self._rewrites, self._least = automaton, rewrites, seq.params.min_tokens
        self._positions = seq.writable(0, seq.limit)
        self._offset, self._state = 0, START
        """After the settled text."""
        self._live = [automaton.accepts]
        """For each offset, the states from which the rest of the answer can complete a match."""
        for offset in reversed(range(len(self._positions))):
            is_steady = len(self._live) > 1 and self._live[-1] is self._live[-2] and offset + 1 != self._least
            live = self._live[-1] if is_steady else self._before(self._live[-1], offset, None)
            self._live.append(self._live[-1] if is_steady or np.array_equal(live, self._live[-1]) else live)
        self._live.reverse()
        if not self._live[0][START]:
            most = len(self._positions)
            length = f"at most {most}" if seq.stop_ids else f"exactly {most}"
            length = f"{self._least} to {most}" if seq.stop_ids and self._least else length
            message = f"No answer of {length} tokens matches structured_outputs, among the tokens that are allowed."
            raise UsageError(message, field="structured_outputs")

    @property
    def is_closed(self) -> bool:
        """Whether the pattern lets no text follow the settled."""
        return not self._automaton.moves[ENDING + 1 :, self._state].any()

    def after(self, tokens: list[int]) -> "Constraint":
        """These have settled."""
        other = copy.copy(self)
        for token in tokens:
            other._offset, other._state = other._offset + 1, self._move(other._state, token)
        if not self._live[other._offset][other._state]:
            raise StrategyError(_BROKEN)
        return other

    def chains(self, seq: Sequence, plan: Forward) -> list[Chain]:
        """For its predictions and then its branches', which are counted from 0."""
        chains, first = [], 0
        for forward in (each for each in (plan, *plan.branches) if each.predict):
            chains += self._chains(seq, forward, first)
            first += len(forward.predict)
        return chains

    def _chains(self, seq: Sequence, forward: Forward, first: int) -> list[Chain]:
        positions, settled = self._positions, self._offset
        offsets = ((bisect.bisect_left(positions, at), at, row) for row, at in enumerate(forward.listed, first))
        rows = {
            offset: row for offset, at, row in offsets if settled <= offset < len(positions) and positions[offset] == at
        }
        if not rows:
            return []
        known = {offset: token for offset, token in enumerate(seq.draft_answer(settled), settled) if token is not None}
        if self._rewrites:
            known = {offset: token for offset, token in known.items() if offset not in rows}
        fed = self._fed(forward, seq.mask_id) | known
        if forward.wants.verifies:
            return self._one_by_one(rows, fed)
        # A draft or a lookahead may be written later, so the candidates fit it too, if it can be part of a match.
        fed = {offset: token for offset, token in fed.items() if offset not in rows or offset in known}
        chain = self._chain(rows, fed) or self._chain(rows, known)
        if chain is None:
            raise StrategyError(_BROKEN)
        return [chain]

    def _chain(self, rows: dict[int, int], known: dict[int, int]) -> Chain | None:
        """From the first open position to the last predicted one. None if the known tokens rule out a match."""
        start, state, stop = self._offset, self._state, max(rows) + 1
        while start in known and start not in rows:
            start, state = start + 1, self._move(state, known[start])
        last = max([*rows, *known]) + 1
        live = end = self._live[last]
        for offset in reversed(range(start, last)):
            live = self._before(live, offset, known.get(offset))
            end = live if offset == stop else end
        if not live[state]:
            return None
        span, classes = range(start, stop), self._automaton.classes
        steps = [(rows.get(offset, -1), classes[known[offset]] if offset in known else -1) for offset in span]
        return Chain(self._automaton, state, end, start, self._least, np.array(steps, np.int64))

    def _one_by_one(self, rows: dict[int, int], fed: dict[int, int]) -> list[Chain]:
        chains, state = [], self._state
        for offset in range(self._offset, max(rows) + 1):
            if offset in rows:
                steps = np.array([(rows[offset], -1)])
                chains.append(Chain(self._automaton, state, self._live[offset + 1], offset, self._least, steps))
            if offset not in fed:
                break
            state = self._move(state, fed[offset])
            if not self._live[offset + 1][state]:  # no candidate equals that token, so what follows is of no use
                break
        return chains

    def _fed(self, forward: Forward, mask_id: int | None) -> dict[int, int]:
        if forward.tokens is None or forward.position_ids is not None:
            return {}
        offsets = range(self._offset, bisect.bisect_left(self._positions, forward.end))
        places = ((offset, self._positions[offset] - forward.start) for offset in offsets)
        return {offset: forward.tokens[at] for offset, at in places if at >= 0 and forward.tokens[at] != mask_id}

    def _move(self, state: int, token: int) -> int:
        return self._automaton.moves.item(self._automaton.classes[token], state)

    def _before(self, live: np.ndarray, offset: int, token: int | None) -> np.ndarray:
        """The states from which this token, or any, leads to a live one."""
        if offset < self._least:
            live = live & (np.arange(len(live)) != END)
        if token is not None:
            return live[self._automaton.moves[self._automaton.classes[token]]]
        sources, targets = self._automaton.pairs
        return np.bincount(sources[live[targets]], minlength=len(live)) > 0
