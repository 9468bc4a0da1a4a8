"""Turns the steps of one launch into its work, and hands each step its share of the results."""

import itertools
import math

import numpy as np
import torch

from diffulex.contract.errors import StrategyError
from diffulex.contract.strategy import Prediction
from diffulex.engine.planes import Planes
from diffulex.engine.schedule import staging
from diffulex.engine.schedule.course import NotFiniteError, Step
from diffulex.engine.schedule.flatten import flatten, slots_of
from diffulex.engine.schedule.request import Request
from diffulex.engine.work import Hooked, Results, Swap, Work
from diffulex.kernels.sampling import RESULTS
from diffulex.samplers.sampler import Sampler


class Manifest:
    """The order in which a launch's steps, spans and predictions lie."""

    def __init__(self, steps: dict[Request, Step], sampler: Sampler) -> None:
        self._sampler = sampler
        # Requests whose logits go through stages come last, so that the others' are never widened to float32.
        pairs = [(request, step) for request, step in steps.items() if not step.changes_logits]
        if len(pairs) < len(steps):
            pairs = sorted(steps.items(), key=lambda pair: (pair[1].changes_logits, bool(pair[1].course.chains)))
        self._pairs = [(request, each) for request, step in pairs for each in (step, *step.guesses)]
        self._spans = [span for _, step in self._pairs for span in step.spans]
        self._draws = [span.draw for span in self._spans if span.draw]
        # The steps that each part of the results is for.
        self._hooked, self._asking, self._recalling, self._comparing = (list[Step]() for _ in range(4))
        self._groups: list[list[Step]] = []

    def work(
        self, planes: Planes, page_size: int, scratch_page: int, copies: dict[int, int], swaps: list[Swap]
    ) -> Work:
        """`copies` maps a K/V slot to the one that it is to be copied from."""
        pages = [request.pages for request, step in self._pairs for _ in step.spans]
        batch, positions, soft = flatten(self._spans, pages, page_size, scratch_page)
        for step in [step for _, step in self._pairs if step.is_sampled]:
            seed = step.course.seed()
            for span in step.spans:
                if span.draw:
                    span.draw.seed = seed
        work = Work(batch, self._sampler.table(self._draws, positions), soft=soft, swaps=swaps)
        if copies:
            work.copies = torch.tensor([[*copies.values()], [*copies]])
        if any([request.collector or step.has_stages for request, step in self._pairs]):  # noqa: C419
            self._add_stages(work, planes, scratch_page)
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
                step.outcome.branches = branches[: len(step.forward.branches)]
        self._deliver_divergences(results.divergences)
        for step, seen in zip(self._asking, results.seen, strict=True):
            step.seen = seen
        for steps, folded in zip(self._groups, results.groups, strict=True):
            for index, step in enumerate(steps):
                if isinstance(folded, Exception):
                    step.outcome = folded
                elif len(folded) and isinstance(step.outcome, Prediction):
                    step.outcome.folded = folded[index, : max(step.spans[0].see)].tolist()
        for step, values in zip(self._hooked, results.hooks, strict=True):
            _take_hooked(step, values)
        if np.isnan(results.rows[:, RESULTS.index("confidence")]).any():
            for _, step in self._pairs:
                step.outcome = NotFiniteError() if _has_nan(step) else step.outcome

    def _add_stages(self, work: Work, planes: Planes, scratch_page: int) -> None:
        starts, page_size, span, first = work.batch.starts.tolist(), work.batch.page_size, 0, 0
        staged, recalled, places, compared = list[staging.Placed](), list[int](), list[np.ndarray](), list[range]()
        for request, step in self._pairs:
            forward, own = step.forward, range(first, first + len(step.spans[0].predict))
            end = first + sum(len(each.predict) for each in step.spans)
            rows = range(first, end - len(own) * bool(step.exact))
            if step.changes_logits and rows:
                self._add_logit_stages(work, step, rows)
            if request.collector is not None:
                self._asking.append(step)
                slots = slots_of(np.array(request.pages, np.int64), page_size)
                work.asks.append(request.collector.ask(step.spans[0], starts[span], slots))
            if forward.layers is not None:
                staged.append(staging.Placed(request, step, starts[span]))
            if forward.wants.kl and own:
                self._recalling.append(step)
                recalled += own
                places.append(planes.places("outputs", request.planes["outputs"], forward.listed, scratch_page))
            if step.exact:
                self._comparing.append(step)
                compared += range(rows.stop, end), own
            span, first = span + len(step.spans), end
        if staged:
            work.layers, self._groups = staging.gather(staged, starts[-1], planes, page_size, scratch_page)
        if recalled:
            work.recalled = torch.tensor(recalled), torch.from_numpy(np.concatenate(places))
        if compared:
            work.compared = torch.tensor([[*itertools.chain(*compared[side::2])] for side in (0, 1)])

    def _add_logit_stages(self, work: Work, step: Step, rows: range) -> None:
        forward, course = step.forward, step.course
        work.logit_runs.append(rows)
        if forward.hook is not None:
            self._hooked.append(step)
            work.hooks.append(Hooked(forward.hook, rows, len(step.spans[0].predict)))
        if course.controls is not None:
            work.biased += course.controls.of(rows.start, work.table["position"][rows.start : rows.stop])
        for chain in course.chains:
            work.chains.append(chain._replace(steps=chain.steps + (chain.steps >= 0) * (rows.start, 0)))

    def _deliver_divergences(self, divergences: np.ndarray) -> None:
        for step in self._recalling:
            assert isinstance(step.outcome, Prediction)
            positions, known = step.forward.listed, step.course.remembered["outputs"]
            pairs = zip(positions, divergences[: len(positions), 0].tolist(), strict=True)
            step.outcome.kl = {position: kl if position in known else math.inf for position, kl in pairs}
            divergences = divergences[len(positions) :]
        for step in self._comparing:
            its, divergences = np.split(divergences, [len(step.forward.predict)])
            step.divergence = max(0.0, float(its[:, 0].mean())), float(its[:, 1].mean())


def _take_hooked(step: Step, values: np.ndarray | Exception) -> None:
    own = step.outcome
    if isinstance(values, Exception):
        step.outcome = values
    elif isinstance(own, Prediction):
        plans = [step.forward, *step.forward.branches]
        if len(values) < sum(len(plan.predict) for plan in plans):  # the hook gave the branches no logits
            own.branches = []
        rows = iter(values[:, 1:].tolist())
        for plan, prediction in zip(plans, [own, *own.branches], strict=False) if values.shape[1] > 1 else ():
            prediction.values = dict(zip(plan.listed, itertools.islice(rows, len(plan.predict)), strict=True))
        if np.isfinite(values[:, 0]).all() and _has_nan(step):
            step.outcome = StrategyError("Its hook left a position no token to draw, or made a logit NaN or +inf.")


def _has_nan(step: Step) -> bool:
    own = step.outcome
    return isinstance(own, Prediction) and math.isnan(sum(sum(it.confidence.values()) for it in (own, *own.branches)))
