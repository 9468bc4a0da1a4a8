"""Lets a device choose among candidates for an op: each is held to the op's twin and timed, and the fastest is kept.

Nothing here knows a device or an op. `contests.py` says what is chosen for a model.
"""

import contextlib
import functools
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from filelock import FileLock
from torch import Tensor
from tqdm.auto import tqdm

from diffulex.contract.errors import warn

C = TypeVar("C")
T = TypeVar("T")
Outcomes = dict[str, dict[str, float | str]]
"""By contest and candidate: its seconds, or why it failed."""

ROWS = (32, 128, 512, 2048)
"""The rows at which candidates are timed. Each stands for more than half as many, and up to twice as many."""
_MARGIN = 1.03
"""The first candidate stays unless another is this much faster, so that noise seldom decides."""


class KernelError(RuntimeError):
    """A kernel disagrees with its twin."""


class Chosen(Generic[C]):
    """An op's candidate for each range of rows."""

    def __init__(self) -> None:
        self.by_rows: dict[int, C] = {}

    def __bool__(self) -> bool:
        """Whether its contests have been decided."""
        return bool(self.by_rows)

    def at(self, rows: int) -> C:
        return self.by_rows[next((timed for timed in self.by_rows if rows <= 2 * timed), max(self.by_rows))]


class Trial(NamedTuple, Generic[C]):
    """An op's inputs."""

    prepare: Callable[[C], Sequence[Callable[[], Tensor]]]
    """A candidate's calls. They take different weights, so that those come from memory as they do in a step."""
    twin: Tensor
    """What the first call must give."""
    tolerance: float
    """As a share of each row's largest value."""


@dataclass(frozen=True)
class Contest(Generic[C]):
    op: str
    """With all of its shapes and formats."""
    rows: int
    candidates: Mapping[str, C]
    """The default is first."""
    trial: Callable[[int], Trial[C]]
    """For a number of rows."""
    chosen: Chosen[C]
    """Where the winner goes. An op's contests come in the order of their rows."""

    @property
    def name(self) -> str:
        return f"{self.op}, {self.rows} rows"


@dataclass(frozen=True)
class Judge:
    enter: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Sets a thread up for the device."""
    record: Callable[[Callable[[], object]], Callable[[], object]] = lambda run: run
    """Makes a function run as it would in a step, such as in a CUDA graph."""
    threads: int = 1
    """For the candidates' first calls, which compile them."""

    def outcomes(self, contest: Contest[Any]) -> dict[str, float | str]:
        names, failures = list(contest.candidates), dict[str, float | str]()
        # The fewest rows of the range too, since they fill no tile and some kernels refuse them.
        for rows in (1 if contest.rows == ROWS[0] else contest.rows // 2 + 1, contest.rows):
            trial = contest.trial(rows)
            with ThreadPoolExecutor(self.threads) as pool:
                found = pool.map(functools.partial(self._attempt, disagreement, trial), contest.candidates.values())
                failures = {name: why for name, why in zip(names, found, strict=True) if why} | failures
        timed = functools.partial(self._attempt, self._seconds, trial)
        return {name: failures.get(name) or timed(contest.candidates[name]) for name in names}

    def _attempt(self, step: Callable[[Trial[C], C], T], trial: Trial[C], candidate: C) -> T | str:
        try:
            with self.enter(), torch.inference_mode():
                return step(trial, candidate)
        except torch.OutOfMemoryError:  # which says nothing of the next start
            raise
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

    def _seconds(self, trial: Trial[C], candidate: C) -> float:
        calls = trial.prepare(candidate)
        run, times = self.record(lambda: [call().shape for call in calls]), []
        for _ in range(4):
            began = time.perf_counter()
            run()
            trial.twin[0, 0].item()  # waits for any device
            times.append(time.perf_counter() - began)
        return min(times) / len(calls)


def disagreement(trial: Trial[C], candidate: C) -> str | None:
    error = (trial.prepare(candidate)[0]() - trial.twin).abs_().amax(1)
    return None if (error <= trial.tolerance * trial.twin.abs().amax(1)).all() else "it disagrees with its twin"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "diffulex")


def hold(contests: Sequence[Contest[Any]], judge: Judge, cache: Path) -> Outcomes:
    """The outcomes of the contests that offer a choice. Those in the file `cache` are not held again."""
    contests = [contest for contest in contests if len(contest.candidates) > 1]
    with _cached(cache) as known:
        new = [each for each in contests if list(known.get(each.name, ())) != list(each.candidates)]
        for contest in tqdm(new, "Choosing kernels, once for this device", disable=not new, mininterval=1):
            outcomes = judge.outcomes(contest)
            _winner(contest, outcomes)  # A device that has crashed fails them all, and that mustn't be kept.
            known[contest.name] = outcomes
    return {contest.name: known[contest.name] for contest in contests}


def choose(contests: Sequence[Contest[Any]], by_rank: Sequence[Outcomes], quiet: bool = False) -> dict[str, str]:
    """Put the winners in place, and name them.

    Ranks must round alike in what they all compute, and a step waits for the slowest. So they all go by the worst
    outcome that any of them had.
    """
    choices, failures = {}, dict[str, str]()
    for contest in contests:
        winner = next(iter(contest.candidates))
        if held := [outcomes[contest.name] for outcomes in by_rank if contest.name in outcomes]:
            worst = {name: max((its.get(name, "a rank lacks it") for its in held), key=_cost) for name in held[0]}
            choices[contest.name] = winner = _winner(contest, worst)
            for name, why in worst.items():
                if isinstance(why, str):
                    choices[contest.name] += f"; {name} was passed over ({why})"
                    failures.setdefault(name, f"{name} for {contest.name} ({why})")
        contest.chosen.by_rows[contest.rows] = contest.candidates[winner]
    if failures and not quiet:
        warn(f"Some kernels failed, and others run in their place. Please report this: {'; '.join(failures.values())}.")
    return choices


def _cost(outcome: float | str) -> float:
    return math.inf if isinstance(outcome, str) else outcome


def _winner(contest: Contest[Any], outcomes: Mapping[str, float | str]) -> str:
    costs = {name: _cost(outcome) * (_MARGIN if place else 1) for place, (name, outcome) in enumerate(outcomes.items())}
    if min(costs.values()) == math.inf:
        reasons = "; ".join(f"{name}: {why}" for name, why in outcomes.items())
        raise KernelError(
            f"Every kernel for {contest.name} failed. Please report this; kernels='torch' with tune_kernels=False runs "
            f"without them. {reasons}"
        )
    return min(costs, key=costs.__getitem__)


@contextlib.contextmanager
def _cached(path: Path) -> Iterator[Outcomes]:
    """Engines that start together take turns, so that they don't disturb each other's timings, and choose alike."""
    with contextlib.ExitStack() as stack:
        known: Outcomes = {}
        with contextlib.suppress(OSError, NotImplementedError):  # Some clusters' file systems have no locks.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(OSError, ValueError):  # What can't be read is timed again.
            known = json.loads(path.read_text())
        before = dict(known)
        try:
            yield known
        finally:
            try:
                if known != before:
                    path.write_text(json.dumps(known, indent=1))
            except OSError as error:
                warn(f"Kernels will be timed again at the next start, since {path} can't be written: {error.strerror}.")
