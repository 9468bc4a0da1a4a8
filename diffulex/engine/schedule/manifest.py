"""Turns the steps of one launch into its work, and hands each step its share of the results."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch

from diffulex.contract.strategy import Prediction
from diffulex.engine.schedule.course import NotFiniteError, Step
from diffulex.engine.schedule.flatten import flatten
from diffulex.engine.schedule.request import Request
from diffulex.engine.work import Hooked, Results, Work
from diffulex.kernels.sampling import RESULTS
from diffulex.samplers.sampler import Sampler


class Manifest:
    """The order in which a launch's steps, spans and predictions lie."""

    def __init__(self, steps: dict[Request, Step], sampler: Sampler) -> None:
        self._sampler = sampler
        # Requests whose logits go through stages come last, so that the others' are never widened to float32.
        pairs = [(request, step) for request, step in steps.items() if step.forward.hook is None]
        pairs += [(request, step) for request, step in steps.items() if step.forward.hook is not None]
        self._pairs = [(request, each) for request, step in pairs for each in (step, *step.guesses)]
        self._spans = [span for _, step in self._pairs for span in step.spans]
        self._draws = [span.draw for span in self._spans if span.draw]
        self._hooked: list[Step] = []

    def work(self, page_size: int, scratch_page: int, copies: dict[int, int]) -> Work:
        """`copies` maps a K/V slot to the one that it is to be copied from."""
        pages = [request.pages for request, step in self._pairs for _ in step.spans]
        batch, positions, soft = flatten(self._spans, pages, page_size, scratch_page)
        for step in [step for _, step in self._pairs if step.is_sampled]:
            seed = step.course.seed()
            for span in step.spans:
                if span.draw:
                    span.draw.seed = seed
        work = Work(batch, self._sampler.table(self._draws, positions), soft=soft)
        if copies:
            work.copies = torch.tensor([[*copies.values()], [*copies]])
        if any([request.collector or step.forward.hook for request, step in self._pairs]):  # noqa: C419
            self._add_stages(work)
        return work

    def deliver(self, results: Results) -> None:
        predictions = self._sampler.predictions(self._draws, results.rows, results.embeddings)
        if len(self._pairs) == len(self._spans) == len(predictions):  # most launches
            for (_, step), prediction in zip(self._pairs, predictions, strict=True):
                step.outcome = prediction
        else:
            each = iter(predictions)
            for _, step in self._pairs:
                step.outcome, *branches = (next(each) if span.draw else Prediction() for span in step.spans)
                step.outcome.branches = branches
        for step, values in zip(self._hooked, results.hooks, strict=True):
            _take_hooked(step, values)
        if results.seen:
            for step, seen in zip(
                (step for request, step in self._pairs if request.collector), results.seen, strict=True
            ):
                step.seen = seen
        if np.isnan(results.rows[:, RESULTS.index("confidence")]).any():
            _fail_not_finite(step for _, step in self._pairs)

    def _add_stages(self, work: Work) -> None:
        index, first, starts = 0, 0, work.batch.starts.tolist()
        for request, step in self._pairs:
            rows = range(first, first + sum(len(span.predict) for span in step.spans))
            if step.forward.hook is not None and rows:
                self._hooked.append(step)
                work.staged.append(rows)
                work.hooks.append(Hooked(step.forward.hook, rows, len(step.spans[0].predict)))
            if request.collector is not None:
                work.asks.append(request.collector.ask(step.spans[0], index, starts[index]))
            index, first = index + len(step.spans), rows.stop


def _take_hooked(step: Step, values: np.ndarray | Exception) -> None:
    if isinstance(values, Exception):
        step.outcome = values
        return
    own = step.outcome
    assert isinstance(own, Prediction)
    if len(values) < sum(len(span.predict) for span in step.spans):  # the hook gave the branches no logits
        own.branches = []
    rows = iter(values.tolist())
    for span, prediction in zip(step.spans, [own, *own.branches], strict=False) if values.shape[1] else ():
        prediction.values = dict(zip(span.forward.listed, itertools.islice(rows, len(span.predict)), strict=True))


def _fail_not_finite(steps: Iterable[Step]) -> None:
    for step in steps:
        own = step.outcome
        if (
            isinstance(own, Prediction)
            and np.isnan([sum(its.confidence.values()) for its in (own, *own.branches)]).any()
        ):
            step.outcome = NotFiniteError()
