"""A pattern as an automaton over tokens. Tokens that act alike in every state form a class, so the tables are small."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from diffulex.contract.errors import UsageError

DEAD, START, END = range(3)
"""States. An end token leads from a match to END, where only end tokens follow."""
BANNED, ENDING = range(2)
"""The classes of the tokens that are never allowed, and of the end tokens."""
MOST_STATES, MOST_EDGES = 1 << 13, 1 << 19
_MOST_CLASSES, _MOST_MOVES = 1 << 14, 1 << 24


class Spellings(NamedTuple):
    """Each token's bytes, or None if it can't be part of a text."""

    first: Sequence[bytes | None]
    """At the start of a text, where some tokenizers drop a space."""
    later: Sequence[bytes | None]


@dataclass(frozen=True)
class Automaton:
    digest: bytes
    """Equal for equal tables, also in another process."""
    classes: np.ndarray = field(compare=False)
    """By token."""
    moves: np.ndarray = field(compare=False)
    """[classes, states]: the next state."""
    accepts: np.ndarray = field(compare=False)
    """By state, whether the answer may stop there."""
    pairs: np.ndarray = field(compare=False)
    """[2, pairs]: the states that some token leads from and to."""
    edges: np.ndarray = field(compare=False)
    """[2, edges]: a class, and a pair that it connects."""


def build(regex: str, spellings: Spellings, ends: Collection[int]) -> Automaton:
    """`regex` is one that `regexes.plain` gave."""
    steps, accepts, initial = _over_bytes(regex)
    effects = _Effects(steps)
    kinds = {(-1, DEAD): BANNED, (-2, DEAD): ENDING}
    classes = np.zeros(len(spellings.later), np.int16)
    for token, (first, later) in enumerate(zip(*spellings, strict=True)):
        if later and first is not None:
            effect = effects.of(later)
            opening = effects.moves[effect if first == later else effects.of(first)].item(initial)
            classes[token] = kinds.setdefault((effect, opening), len(kinds))
    classes[list(ends)] = ENDING
    moves = np.stack([effects.moves[effect] * (effect >= 0) for effect, _ in kinds]).astype(np.int16)
    moves[:, START], moves[:, END] = [opening for _, opening in kinds], DEAD
    accepts[START], accepts[END] = accepts[initial], True
    moves[ENDING, accepts] = END
    moves[np.bincount(classes, minlength=len(moves)) == 0] = DEAD
    return _tabled(classes, *_trimmed(moves, accepts))


class _Effects:
    """What byte strings do to every state. Few differ, so most bytes of most tokens cost one look-up."""

    def __init__(self, steps: np.ndarray) -> None:
        self._steps = steps
        self.moves = [np.arange(steps.shape[1], dtype=np.int16), np.zeros(steps.shape[1], np.int16)]
        self._ids = {each.tobytes(): index for index, each in enumerate(self.moves)}
        self._then: list[dict[int, int]] = [{}, {}]

    def of(self, spelling: bytes) -> int:
        effect = 0
        for byte in spelling:
            known = self._then[effect]
            if byte not in known:
                moves = self._steps[byte, self.moves[effect]]
                known[byte] = self._ids.setdefault(moves.tobytes(), len(self.moves))
                if known[byte] == len(self.moves):
                    self.moves.append(moves)
                    self._then.append({})
                    _limit(len(self.moves), _MOST_CLASSES, "classes of tokens")
            effect = known[byte]
        return effect


def _over_bytes(regex: str) -> tuple[np.ndarray, np.ndarray, int]:
    """[256, states] next states, the states that accept, and the initial one."""
    from outlines_core import Index, Vocabulary

    # Without the anchor it stops at the shortest match. It also builds the states of a search that starts anywhere,
    # which are few only if the first character doesn't recur.
    try:
        index = Index(rf"\x00(?:{regex})$", Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
    except ValueError as error:
        raise UsageError(f"outlines-core can't compile the pattern: {str(error)[:200]}") from None
    transitions, final = index.get_transitions(), index.get_final_states()
    found = {index.get_initial_state(), *final, *transitions}
    _limit(len(found), MOST_STATES, "states")
    number = {state: at for at, state in enumerate(sorted(found), END + 1)}
    steps = np.zeros((257, len(number) + END + 1), np.int16)
    for state, following in transitions.items():
        steps[list(following), number[state]] = [number.get(each, DEAD) for each in following.values()]
    accepts = np.isin(np.arange(steps.shape[1]), [number[state] for state in final])
    return steps[:256], accepts, number[transitions[index.get_initial_state()][0]]


def _trimmed(moves: np.ndarray, accepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without the states that no tokens lead to, such as most of those inside a character."""
    kept, fresh = np.arange(len(accepts)) <= END, np.array([START])
    while len(fresh):
        reached = np.unique(moves[:, fresh])
        fresh = reached[~kept[reached]]
        kept[fresh] = True
    return (kept.cumsum() - 1).astype(np.int16)[moves[:, kept]], accepts[kept]


def _tabled(classes: np.ndarray, moves: np.ndarray, accepts: np.ndarray) -> Automaton:
    kinds, sources = moves.nonzero()
    _limit(len(kinds), MOST_EDGES, "edges")
    _limit(moves.size, _MOST_MOVES, "pairs of a state and a class of tokens")
    pairs, pair_of = np.unique(sources * len(accepts) + moves[kinds, sources], return_inverse=True)
    digest = hashlib.sha256(b"".join(each.tobytes() for each in (classes, moves, accepts))).digest()
    ends, edges = np.stack(np.divmod(pairs, len(accepts))), np.stack([kinds, pair_of]).astype(np.int32)
    return Automaton(digest, classes, moves, accepts, ends, edges)


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise UsageError(f"The pattern is too large: it has over {most} {what}. Long bounded repeats take the most.")
