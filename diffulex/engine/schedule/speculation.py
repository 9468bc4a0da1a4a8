"""Guesses a request's next steps, for any strategy, and recognises a guess that has come true.

A guess is a copy of the request that was handed the last prediction again. Its plan runs beside the real one. If the
real request then arrives at the very same plan, inputs and seed, the model's answer to it is there already.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from diffulex.contract.strategy import Forward, Guessed, Prediction
from diffulex.engine.schedule.course import Course, Step
from diffulex.engine.schedule.span import Span

_ODDS = (0.7, 0.2, 0.05)
"""Roughly how often the strategy's first, second and third choice under the last prediction is its real next step."""
_WORST = {"confidence": 0.0, "margin": 0.0, "entropy": math.inf}
_BY_POSITION = [field.name for field in dataclasses.fields(Prediction) if field.default_factory is dict]


def guesses(real: Step, last: Prediction) -> Iterator[Step]:
    """Steps that may follow the real one, likeliest first. Each comes after the one that it builds on."""
    real.course.seed()  # before any copy of the generator is made
    found, order = list[Step](), itertools.count()
    # An entry is a step to go on from, with the positions that its likelier successors wrote.
    heap: list[tuple[float, int, float, Step, int, frozenset[int]]] = [(-1, next(order), 1, real, 0, frozenset())]
    while heap:
        _, _, odds, parent, rank, taken = heapq.heappop(heap)
        if (successor := _successor(parent, last, taken)) is None:
            continue
        guess, written = successor
        if rank + 1 < len(_ODDS) and written - taken:
            heapq.heappush(heap, (-odds * _ODDS[rank + 1], next(order), odds, parent, rank + 1, taken | written))
        if (
            matching(guess.course, guess.course.path, found) is None
        ):  # another order of the same writes may have led here
            found.append(guess)
            heapq.heappush(
                heap, (-odds * _ODDS[rank] * _ODDS[0], next(order), odds * _ODDS[rank], guess, 0, frozenset())
            )
            yield guess


def matching(course: Course, path: Sequence[Span], candidates: Sequence[Step]) -> Step | None:
    """The guess that computed exactly what this request has planned, after the spans of `path` were written."""
    for guess in candidates:
        other, own = guess.course, guess.spans[0]
        if (
            other.inputs == course.inputs
            and (other.computed, other.final) == (course.computed, course.final)
            and _are_equal(own.forward, course.plan().forward)
            and other.seed() == course.seed()
            and (course.constraint is None or other.seq.draft(0) == course.seq.draft(0))  # it heeds all that is written
            and _showing(other.path, own) == _showing(path, own)
            and [span.inputs for span in guess.spans[1:]] == [span.inputs for span in course.plan().spans[1:]]
        ):
            return guess
    return None


def _successor(parent: Step, last: Prediction, taken: frozenset[int]) -> tuple[Step, frozenset[int]] | None:
    """The step after `parent` if the model thought as it last did, except of `taken`, and the positions written."""
    forward = parent.forward
    if forward.wants.embedding or _uses_planes(forward) or not last.token.keys() >= set(forward.listed):
        return None
    try:
        course = parent.course.fork()
        seq, before = course.seq, set(parent.course.seq.masked(0, forward.end + 1))
        settled, kept = course.apply(_stale(last, forward, taken))
        stops = not seq.stop_ids.isdisjoint(seq.tokens[seq.settled : settled])
        if stops or settled >= seq.limit or seq.result is not None or course.steps == seq.params.max_nfe:
            return None
        seq.settled = max(seq.settled, settled)
        course.path = (*parent.course.path, parent.spans[0], *(() if kept is None else [parent.spans[kept + 1]]))
        guess = course.plan()
        course.seed()
    except Exception:  # The copy was told what the model never said, so it may fail where the real request won't.
        return None
    if _uses_planes(guess.forward) or any(span.forward.embeds is not None for span in guess.spans):
        return None
    return guess, frozenset(before.difference(seq.masked(0, forward.end + 1)))


def _stale(last: Prediction, forward: Forward, taken: frozenset[int]) -> Guessed:
    stale = Guessed()
    for name in _BY_POSITION:
        if known := getattr(last, name):
            column = {position: known[position] for position in forward.listed if position in known}
            setattr(
                stale, name, column | dict.fromkeys(taken & column.keys() if name in _WORST else (), _WORST.get(name))
            )
    # Where the hook leaves the branches no prediction, the last step had none either.
    stale.branches = [_stale(last, branch, taken) for branch in forward.branches] if last.branches else []
    return stale


def _showing(path: Sequence[Span], span: Span) -> list[Span]:
    return [earlier for earlier in path if earlier.parent is not None and not span.covers(earlier)]


def _uses_planes(forward: Forward) -> bool:
    """Such a forward changes what the request remembers, and a guess has no copy of that."""
    return forward.layers is not None or forward.wants.kl


def _are_equal(one: Any, other: Any) -> bool:
    """By value, also where a hook's arguments hold tensors or arrays, which `==` can't say of."""
    if one is other:
        return True
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return (one.device, one.dtype) == (other.device, other.dtype) and torch.equal(one, other)
    if isinstance(one, torch.Tensor | np.ndarray) or isinstance(other, torch.Tensor | np.ndarray):
        return type(one) is type(other) and one.dtype == other.dtype and np.array_equal(one, other)
    if type(one) is type(other) and dataclasses.is_dataclass(one):
        return all(_are_equal(getattr(one, it.name), getattr(other, it.name)) for it in dataclasses.fields(one))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple) and not {*map(type, one)} <= {int, float}:
        return len(one) == len(other) and all(map(_are_equal, one, other))
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # an object of the user's that holds a tensor
        return False
