"""Checks a strategy's plan, so that a faulty one can harm neither the batch nor the prefix cache."""

import dataclasses
import math
import numbers
import operator
from array import array
from collections import abc
from typing import Any

from torch import Tensor

from diffulex.contract.errors import StrategyError
from diffulex.contract.sequence import Sequence
from diffulex.contract.strategy import Embeds, Forward, Hook, Wants
from diffulex.engine.schedule.job import Job
from diffulex.engine.schedule.span import shift_of
from diffulex.engine.schedule.stage_checks import check_stages
from diffulex.engine.schedule.values import LISTS, WHOLE, expect, listed, whole_numbers, within

Rows = tuple["array[int]", "array[int]"]
"""A span's input ids and key bounds."""

_FREE_PARTS = ("start", "end", "see", "final", "predict", "wants")
_rare_parts = operator.attrgetter(
    *(field.name for field in dataclasses.fields(Forward) if field.name not in _FREE_PARTS)
)
_UNUSED = _rare_parts(Forward(0, 0, 0))
outline_of = operator.attrgetter(*(field.name for field in dataclasses.fields(Forward) if field.name != "predict"))
"""All of a plan but the positions that it predicts."""


def can_repeat(forward: Forward) -> bool:
    """Whether a checked plan's outline says all about it: it has no part that could change in place, or be stale."""
    return (
        type(forward.see) is int
        and forward.see <= forward.end
        and forward.wants.logprob_of is None
        and not forward.wants.kl
        and all(map(operator.is_, _rare_parts(forward), _UNUSED))
    )


def checked_plan(forward: Forward, seq: Sequence, job: Job, computed: int, final: int, shift: int) -> list[Rows]:
    """For the plan and then for each branch. The request has K/V below `computed`, and for good below `final`."""
    if type(forward) is not Forward:
        expect("plan", forward, Forward, "a Forward")
    found = [_checked_span(forward, seq, job.extent, computed, final, shift)]
    if forward.layers is not None or forward.wants.kl:
        check_stages(forward, seq, job.plane_pages, final)
    if forward.hook is not None:
        expect("hook", forward.hook, Hook, "a Hook")
        expect("hook.function", forward.hook.function, abc.Callable, "a function")
        expect("hook.arguments", forward.hook.arguments, tuple, "a tuple")
    if type(forward.branches) is tuple and not forward.branches:
        return found
    expect("branches", forward.branches, LISTS, "a list of Forwards")
    rows = 0
    for index, branch in enumerate(forward.branches):
        expect(f"branches[{index}]", branch, Forward, "a Forward")
        if branch.branches or branch.hook is not None or branch.final or branch.layers is not None:
            raise StrategyError(
                f"Its branch {index} has `branches`, a `hook`, `layers` or `final`, which only the plan may have."
            )
        try:
            found.append(_checked_span(branch, seq, job.extent, max(computed, forward.end), 0, shift))
        except StrategyError as error:
            raise StrategyError(f"In branch {index}, which reads only its own rows and its parent's: {error}") from None
        if branch.wants.kl:
            raise StrategyError(f"Its branch {index} wants `kl`, which only the plan may.")
        rows += branch.end - branch.start if branch.rows is None else len(branch.rows)
    if rows > job.branch_rows:
        raise StrategyError(f"Its branches have {rows} rows, but its `branch_rows` promised at most {job.branch_rows}.")
    return found


def _checked_span(forward: Forward, seq: Sequence, extent: int, computed: int, final: int, shift: int) -> Rows:
    start, end = forward.start, forward.end
    if not (type(start) is type(end) is type(forward.final) is int and type(forward.adapter) is bool):
        for name in ("start", "end", "final"):
            expect(name, getattr(forward, name), WHOLE, "a whole number")
        expect("adapter", forward.adapter, bool, "True or False")
    if not 0 <= start < end <= extent:
        raise StrategyError(f"Its span {start}..{end} is empty, or not within its extent 0..{extent}.")
    if start > computed:
        raise StrategyError(f"Its span starts at {start}, but positions from {computed} on have no K/V.")
    ids = whole_numbers("tokens", seq.tokens[start:end] if forward.tokens is None else forward.tokens)
    one_bound = type(forward.see) is not list and isinstance(forward.see, WHOLE)
    see = whole_numbers("see", [forward.see]) * (end - start) if one_bound else whole_numbers("see", forward.see)
    if not len(ids) == len(see) == end - start:
        raise StrategyError(f"Its span {start}..{end} has {len(ids)} tokens and {len(see)} entries in `see`.")
    if forward.tokens is not None:
        within("tokens", ids, 0, seq.model.vocab_size)
    if not (one_bound and 0 < see[0] <= end):
        within("see", {*see}, 1, max(end, computed) + 1)
    if forward.alignment not in (None, "shift", "no_shift"):
        raise StrategyError(f"It has the unknown alignment {forward.alignment!r}.")
    shift = shift_of(forward, shift)
    # A gap at the very start has no row before it, and is read from its own.
    within("predict", listed("predict", forward.predict), min(shift, seq.prompt_len), forward.end + shift)
    if forward.predict_as is not None:
        within("predict_as", listed("predict_as", forward.predict_as), 0, extent + 1)
        if not len({*forward.predict_as}) == len(forward.predict_as) == len(forward.predict):
            raise StrategyError(f"Its `predict_as` must list {len(forward.predict)} different positions.")
    if seq.model.routing_block > 1:
        _check_whole_blocks(forward, see, seq.model.routing_block)
    if forward.final > final:
        if start > final or forward.final > end:
            raise StrategyError(f"It calls {final}..{forward.final} final, but computes only {start}..{end}.")
        if (see[0] if one_bound else max(see[final - start : forward.final - start])) > forward.final:
            raise StrategyError(f"It calls the positions below {forward.final} final, but they see later ones.")
    _check_wants(forward.wants, len(forward.predict), seq)
    if not (forward.anchor is forward.embeds is forward.rows is forward.position_ids is forward.hide is None):
        _check_extras(forward, seq, see, computed, final)
    return ids, see


def _check_extras(forward: Forward, seq: Sequence, see: "array[int]", computed: int, final: int) -> None:
    changeable = range(max(forward.start, final, forward.final), forward.end)
    if forward.anchor is not None:
        within("anchor", [forward.anchor], changeable.start, forward.end + 1)
    if forward.embeds is not None:
        _check_embeds(forward.embeds, changeable, seq)
    if forward.rows is not None:
        _check_rows(forward, computed, final)
    if forward.position_ids is not None or forward.hide is not None:
        _check_unusual(forward, see, changeable)


def _check_whole_blocks(forward: Forward, see: "array[int]", block: int) -> None:
    """The router takes each run of rows for a block. Splits and cache keys go by `see`, which must so cover it too."""
    start, end, why = forward.start, forward.end, f"The model routes whole blocks of {block} positions, counted from 0"
    if start % block or end % block or forward.rows is not None:
        raise StrategyError(f"{why}, but its span {start}..{end} {'has `rows`' if forward.rows else 'cuts one'}.")
    for first in range(start, end, block):
        if min(see[first - start : first - start + block]) < first + block:
            raise StrategyError(f"{why}, but the block at {first} doesn't see all of itself.")


def _check_embeds(embeds: Embeds, changeable: range, seq: Sequence) -> None:
    expect("embeds", embeds, Embeds, "an Embeds")
    within("embeds.positions", listed("embeds.positions", embeds.positions), changeable.start, changeable.stop)
    if not isinstance(embeds.vectors, Tensor):
        _check_blends(embeds, seq)
    elif (shape := tuple(embeds.vectors.shape)) != (len(embeds.positions), seq.model.hidden_size):
        raise StrategyError(f"It has {len(embeds.positions)} soft positions, but vectors of shape {shape}.")


def _check_blends(embeds: Embeds, seq: Sequence) -> None:
    blends: Any = embeds.vectors
    expect("embeds.vectors", blends, LISTS, "a list of blends or a tensor")
    if len(blends) != len(embeds.positions):
        raise StrategyError(f"It has {len(embeds.positions)} soft positions, which need one blend each.")
    try:
        pairs = [pair for blend in blends if len(blend) for pair in blend]
        tokens, is_finite = [token for token, _ in pairs], math.isfinite(sum(weight for _, weight in pairs))
    except (TypeError, ValueError):
        is_finite = False
    if not is_finite:
        raise StrategyError("Each of its blends must be a list of (token, weight), with finite weights.")
    within("embeds.vectors", tokens, 0, seq.model.vocab_size)


def _check_rows(forward: Forward, computed: int, final: int) -> None:
    rows = list(listed("rows", forward.rows))
    within("rows", rows, forward.start, forward.end)
    if not rows or rows != sorted(set(rows)):
        raise StrategyError("Its `rows` must list at least one position, in rising order and each once.")
    if left_out := {*range(computed, forward.end), *range(final, forward.final)}.difference(rows):
        raise StrategyError(f"Its `rows` leave out position {min(left_out)}, which has no K/V yet or is to be final.")


def _check_unusual(forward: Forward, see: "array[int]", changeable: range) -> None:
    """Final rows are shared by their tokens and what they see, so they can have neither."""
    start = forward.start
    if forward.position_ids is not None:
        ids = whole_numbers("position_ids", forward.position_ids)
        if len(ids) != len(see):
            raise StrategyError(f"Its span {start}..{forward.end} has {len(ids)} entries in `position_ids`.")
        within("position_ids", ids, 0, 2**24)
        if any(ids[row - start] != row for row in range(start, min(changeable.start, forward.end))):
            raise StrategyError(
                f"Its `position_ids` must equal the positions below {changeable.start}, which are final."
            )
    if forward.hide is not None:
        expect("hide", forward.hide, abc.Mapping, "a mapping from a row's position to the key that it is blind to")
        within("hide", forward.hide, changeable.start, changeable.stop)
        for row, key in forward.hide.items():
            if see[row - start] == 1:
                raise StrategyError(f"Its `hide` leaves position {row} nothing to see.")
            within(f"hide[{row}]", [key], 0, see[row - start])


def _check_wants(wants: Wants, count: int, seq: Sequence) -> None:
    expect("wants", wants, Wants, "a Wants")
    if wants.distribution not in ("untempered", "tempered", "filtered"):
        raise StrategyError(f"It wants the unknown distribution {wants.distribution!r}.")
    if wants.temperature is not None and not (
        isinstance(wants.temperature, numbers.Real) and 0 <= float(wants.temperature) < math.inf
    ):
        raise StrategyError(f"It wants the temperature {wants.temperature!r}.")
    if not (isinstance(wants.top_k, WHOLE) and 0 <= wants.top_k <= seq.model.num_tokens):
        raise StrategyError(f"It wants the top {wants.top_k!r} of {seq.model.num_tokens} tokens.")
    if wants.logprob_of is not None:
        if len(listed("logprob_of", wants.logprob_of)) != count:
            raise StrategyError(f"It wants {len(wants.logprob_of)} log-probabilities for {count} positions.")
        within("logprob_of", wants.logprob_of, 0, seq.model.vocab_size)
