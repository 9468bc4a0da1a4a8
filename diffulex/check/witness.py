"""Stands between the engine and one request's strategy, and watches every call."""

import dataclasses
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from diffulex.contract.errors import StrategyError
from diffulex.contract.sequence import Sequence
from diffulex.contract.strategy import Forward, Guessed, Prediction, Strategy, Wants

_ENTROPY_TOLERANCE = 1e-3


Place = tuple[int, int]
"""A span, with 0 for the plan's own and then its branches, and a position."""


class CheckFailed(AssertionError):
    """A strategy broke an invariant. The message names the trial, the request and the step."""


class Step(NamedTuple):
    """A predicting forward, and the sequence after it."""

    prediction: Prediction
    entropy: dict[Place, float]
    draft: list[int | None]


@dataclass
class Watched:
    inner: Any
    steps: list[Step] = field(default_factory=list)
    current: int = 1
    """The step that was planned last, counted from 1."""
    furthest: int = 0
    widest_growth: int = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"steps": []}  # only a guess is a copy, and it records nothing


@dataclass(frozen=True, kw_only=True)
class Witness(Strategy[Watched]):
    """Records an undisturbed run, or holds a disturbed one to that record.

    Predictions are compared as whole distributions, through their entropy. That shows wrong K/V even where the tokens
    happen to agree. The strategy is then handed the recorded prediction, so rounding can't raise a false alarm.
    """

    inner: Strategy[Any]
    expected: list[Step] | None = None

    @property
    def patience(self) -> int:  # type: ignore[override]
        return self.inner.patience

    @property
    def needs_shift(self) -> bool:  # type: ignore[override]
        return self.inner.needs_shift

    @property
    def swaps(self) -> bool:  # type: ignore[override]
        return self.inner.swaps

    def extent(self, seq: Sequence) -> int:
        return self.inner.extent(seq)

    def branch_rows(self, seq: Sequence) -> int:
        return self.inner.branch_rows(seq)

    def settled(self, seq: Sequence, state: Watched) -> int:
        return self.inner.settled(seq, state.inner)

    def start(self, seq: Sequence) -> Watched:
        return Watched(self.inner.start(seq))

    def plan(self, seq: Sequence, state: Watched) -> Forward:
        state.current = len(state.steps) + 1
        state.inner = _through_pickle(state.inner)
        before = _snapshot(seq, state.inner)
        forward = self.inner.plan(seq, state.inner)
        if _snapshot(seq, state.inner) != before:
            raise StrategyError("Its `plan` changed the sequence, the generator or the state.")
        if not _is_well_formed(forward):
            return forward  # the engine says what is wrong with it
        end = max(each.end for each in (forward, *forward.branches))
        state.widest_growth = max(state.widest_growth, end - state.furthest)
        state.furthest = max(state.furthest, end)
        return dataclasses.replace(_with_entropy(forward), branches=list(map(_with_entropy, forward.branches)))

    def apply(self, seq: Sequence, state: Watched, prediction: Prediction) -> None:
        if isinstance(prediction, Guessed):  # a copy that speculation runs ahead owes the record nothing
            return self.inner.apply(seq, state.inner, prediction)
        forward, index = self.inner.plan(seq, state.inner), len(state.steps)
        entropy: dict[Place, float] = {}
        for span, (plan, own) in enumerate(
            zip((forward, *forward.branches), (prediction, *prediction.branches), strict=False)
        ):
            entropy |= {(span, position): value for position, value in own.entropy.items()}
            own.entropy = own.entropy if plan.wants.entropy else {}
        expected = self._expected(index, entropy) if entropy else None
        given = prediction if expected is None else expected.prediction
        before, written = list(seq.tokens), len(seq.trace or ())
        self.inner.apply(seq, state.inner, given)
        changed = {position for position, token in enumerate(before) if seq.tokens[position : position + 1] != [token]}
        if stray := changed - {seq.writable(0, len(seq.tokens))[write.offset] for write in (seq.trace or [])[written:]}:
            raise StrategyError(f"It changed position {min(stray)} without `seq.write`.")
        draft = seq.draft(seq.prompt_len)
        if expected is not None and draft != expected.draft:
            raise StrategyError(f"The same prediction gave {_difference(draft, expected.draft, seq.prompt_len)}.")
        if entropy:
            state.steps.append(Step(prediction, entropy, draft))

    def preempt(self, seq: Sequence, state: Watched) -> None:
        self.inner.preempt(seq, state.inner)

    def _expected(self, index: int, entropy: dict[Place, float]) -> Step | None:
        if self.expected is None:
            return None
        if index >= len(self.expected):
            raise StrategyError(f"The undisturbed run had ended after {index} steps.")
        step = self.expected[index]
        if entropy.keys() != step.entropy.keys():
            ours, theirs = ([position for _, position in each] for each in (entropy, step.entropy))
            raise StrategyError(f"It predicts {ours}, where the undisturbed run had {theirs}.")
        for span, position in entropy:
            if abs(entropy[span, position] - step.entropy[span, position]) > _ENTROPY_TOLERANCE:
                raise StrategyError(
                    f"The prediction for position {position}{f' in branch {span - 1}' * bool(span)} is not that of the "
                    "undisturbed run, so the forward read other tokens or other K/V, or its hook isn't pure."
                )
        return step


def _is_well_formed(forward: Forward) -> bool:
    if not isinstance(forward, Forward) or not isinstance(forward.branches, list | tuple):
        return False
    spans = (forward, *forward.branches)
    return all(
        isinstance(each, Forward) and isinstance(each.wants, Wants) and isinstance(each.end, int) for each in spans
    )


def _with_entropy(forward: Forward) -> Forward:
    return dataclasses.replace(forward, wants=dataclasses.replace(forward.wants, entropy=True))


def _difference(draft: list[int | None], expected: list[int | None], start: int) -> str:
    for position, (ours, theirs) in enumerate(zip(draft, expected, strict=False), start):
        if ours != theirs:
            ours_named, theirs_named = ("a mask" if token is None else f"token {token}" for token in (ours, theirs))
            return f"{ours_named} at position {position}, where the undisturbed run had {theirs_named}"
    return f"{len(draft)} open positions, where the undisturbed run had {len(expected)}"


def _through_pickle(state: Any) -> Any:
    try:
        return pickle.loads(pickle.dumps(state))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise StrategyError(f"Its state does not survive pickling: {error}") from None


def _snapshot(seq: Sequence, state: Any) -> tuple[Any, ...]:
    return pickle.dumps(state), seq.draft(0), len(seq.tokens), seq.rng.getstate()
