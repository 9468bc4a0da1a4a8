"""Gathers a request's activations by step, so that they don't show how its forwards were scheduled."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.console.terminal import gib
from diffulex.contract import sequence
from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Activations
from diffulex.contract.strategy import Forward, Strategy
from diffulex.engine.schedule.span import Span, rows_from
from diffulex.engine.work import Ask, Seen
from diffulex.kernels.batch import Indices
from diffulex.models.architecture import Architecture

_ADVICE = "Ask for fewer layers, lower max_tokens or max_nfe, or raise max_activations_gib."


class Collector:
    """A step gets the rows of its plan that weren't final before it, and the rows that it predicts from.

    So a rebuild after a preemption adds nothing, and the parts of a split span are joined.
    """

    def __init__(self, seq: sequence.Sequence, strategy: Strategy[Any], extent: int, model: Architecture) -> None:
        """Refuses a request that would hold too much."""
        params, depth = seq.params, len(model.layers)
        self.steps: list[Activations] = []
        self._hidden_states = _layers("output_hidden_states", params.output_hidden_states, depth + 1)
        self._attentions = _layers("output_attentions", params.output_attentions, depth)
        self._limit, self._held = params.max_activations_gib * 2**30, 0
        self._final = 0
        self._rebuilt = 0  # until the next step, the positions below are computed only because their K/V were lost
        self._earlier: list[tuple[list[int], Seen]] = []  # of plans that only stored K/V
        self._parts: list[tuple[list[int], Seen]] = []  # of the plan that is under way
        heads = sum(model.layers[layer].attention.heads for layer in self._attentions.values())
        steps, rows = _likely_course(seq, strategy, extent)
        size = 4 * rows * (len(self._hidden_states) * model.hidden_size + heads * extent)
        if size > self._limit:
            raise UsageError(
                f"Its activations could take {gib(size)} over {steps} steps, and the limit is {gib(self._limit)}. "
                + _ADVICE
            )

    def ask(self, span: Span, first_row: int, slots: Indices) -> Ask:
        """Of the request's own span, which starts at this row of the batch. `slots` are the request's."""
        wanted = set(self._positions(span))
        rows = [row for row, position in enumerate(span.rows, first_row) if position in wanted]
        layers = (frozenset(each.values() if rows else ()) for each in (self._hidden_states, self._attentions))
        return Ask(torch.tensor(rows, dtype=torch.int64), torch.from_numpy(slots[: max(span.see)]), *layers)

    def take(self, span: Span, seen: Seen, is_last: bool) -> str | None:
        """The span has run. Gives why the request must end, if it holds too much."""
        if positions := self._positions(span):
            self._parts.append((positions, seen))
        if not is_last:
            return None
        self._earlier, self._parts = self._earlier + self._parts, []
        self._final = max(self._final, span.forward.final)
        if not _is_step(span.forward):
            return None
        step, self._earlier, self._rebuilt = self._joined(self._earlier, span), [], 0
        self._held += sum(tensor.nbytes for tensor in (*step.hidden_states.values(), *step.attentions.values()))
        if self._held > self._limit:
            return f"Its activations take {gib(self._held)} at step {step.step}, over {gib(self._limit)}. {_ADVICE}"
        self.steps.append(step)
        return None

    def preempt(self, start: int) -> None:
        """`start` is that of the plan which the request would have made next."""
        self._parts, self._rebuilt = [], max(self._rebuilt, start)

    def _positions(self, span: Span) -> list[int]:
        end = span.forward.end if _is_step(span.forward) else span.forward.final
        fresh = {position for position in span.stored if max(self._final, self._rebuilt) <= position < end}
        return sorted(fresh.union(max(0, position - span.shift) for position in span.predict))

    @torch.inference_mode(False)  # or a probe couldn't be trained on them
    def _joined(self, parts: list[tuple[list[int], Seen]], span: Span) -> Activations:
        listed = [position for positions, _ in parts for position in positions]
        latest = dict(sorted((position, index) for index, position in enumerate(listed)))
        order, positions = list(latest.values()), list(latest)
        width = max((max(span.inputs.see[position], position + 1) for position in positions), default=0)

        def rows_of(tensors: list[Tensor], axis: int) -> Tensor:
            return torch.cat(tensors, axis).index_select(axis, torch.tensor(order))

        def padded(weights: Tensor) -> Tensor:
            return F.pad(weights, (0, width - weights.shape[-1]))

        step = Activations(len(self.steps) + 1, positions, span.inputs.ids[:width].tolist(), {}, {})
        for name, layer in self._hidden_states.items() if parts else ():
            step.hidden_states[name] = rows_of([seen.hidden_states[layer] for _, seen in parts], 0)
        for name, layer in self._attentions.items() if parts else ():
            step.attentions[name] = rows_of([padded(seen.attentions[layer]) for _, seen in parts], 1)
        return step


def _is_step(forward: Forward) -> bool:
    return any(each.predict for each in (forward, *forward.branches))


def _layers(name: str, asked: bool | Sequence[int], count: int) -> dict[int, int]:
    """From each index as it was given to the one that counts from 0."""
    indices = range(count * asked) if isinstance(asked, bool) else asked
    if outside := [index for index in indices if not -count <= index < count]:
        raise UsageError(f"{name} holds {outside[0]}, but this model's run from 0 to {count - 1}.", field=name)
    return {index: index % count for index in indices}


def _likely_course(seq: sequence.Sequence, strategy: Strategy[Any], extent: int) -> tuple[int, int]:
    """The steps and their rows in all, if each step writes one token and is as wide as the first."""
    steps = len(seq.writable(0, seq.limit))
    steps, rows = min(steps, seq.params.max_nfe or steps), 0
    with contextlib.suppress(Exception):  # the engine meets the same fault, and reports it as the strategy's
        trial = seq.fork()
        forward = strategy.plan(trial, strategy.start(trial))
        rows = steps * len(rows_from(forward, max(forward.start, forward.final)))
    return steps, min(rows + extent, steps * extent)
