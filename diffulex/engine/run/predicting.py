"""From a model call's hidden states to each step's prediction, through its hook if it has one."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from diffulex.contract.errors import StrategyError
from diffulex.contract.strategy import Prediction
from diffulex.engine.run.runner import Runner
from diffulex.engine.schedule.decoding import Step
from diffulex.engine.schedule.span import Span
from diffulex.kernels.sampling import Head, Sampler

_HOOKED_ELEMENTS = 2**25
"""Logits that are made for hooks at once, unless a single step needs more."""


class _PastTheHead:
    """Lets the sampler take logits in place of hidden states."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def logits(self, ready: Tensor) -> Tensor:
        return ready

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)


def predict(sampler: Sampler, runner: Runner, hidden: Tensor, steps: Sequence[Step]) -> None:
    """Give each step its prediction. `hidden` has a row for each predicted position of each span, in order."""
    plain = [step for step in steps if step.spans[0].forward.hook is None or not step.predicted]
    if len(plain) < len(steps):
        rows = dict(zip(steps, hidden.split([step.predicted for step in steps]), strict=True))
        hidden = torch.cat([hidden[:0], *(rows.pop(step) for step in plain)])
        for group in _groups(list(rows), _HOOKED_ELEMENTS // runner.config.model.vocab_size):
            _predict_hooked(sampler, runner, runner.logits(torch.cat([rows[step] for step in group])).float(), group)
    _draw(sampler, runner, hidden, [(step, step.spans) for step in plain])


def _draw(sampler: Sampler, head: Head, rows: Tensor, steps: list[tuple[Step, list[Span]]]) -> None:
    draws = [step.decoding.draw(span) for step, spans in steps for span in spans if span.predict]
    drawn = iter(sampler.predict(head, rows, draws))
    for step, spans in steps:
        step.prediction = first = next(drawn) if spans[0].predict else Prediction()
        if len(spans) > 1:
            first.branches = [next(drawn) if span.predict else Prediction() for span in spans[1:]]


def _predict_hooked(sampler: Sampler, runner: Runner, logits: Tensor, steps: list[Step]) -> None:
    results: dict[Step, tuple[Tensor, Tensor]] = {}
    for step, own in zip(steps, logits.split([step.predicted for step in steps]), strict=True):
        try:
            results[step] = _call_hook(step, own)
        except Exception as error:
            step.prediction = error
    if not results:
        return
    drawn = [
        (step, step.spans if len(rows) == step.predicted else step.spans[:1]) for step, (rows, _) in results.items()
    ]
    _draw(sampler, cast(Head, _PastTheHead(runner)), torch.cat([rows for rows, _ in results.values()]), drawn)
    if not any(values.numel() for _, values in results.values()):
        return
    numbers = iter(torch.cat([values.flatten() for _, values in results.values()]).tolist())  # one copy for them all
    for step, spans in drawn:
        first, width = cast(Prediction, step.prediction), results[step][1].shape[1]
        for span, prediction in zip(spans, [first, *first.branches], strict=True) if width else ():
            prediction.values = {position: [next(numbers) for _ in range(width)] for position in span.forward.listed}


def _call_hook(step: Step, logits: Tensor) -> tuple[Tensor, Tensor]:
    hook, counts = step.spans[0].forward.hook, {len(step.spans[0].predict), step.predicted}
    assert hook is not None
    result = hook.function(logits, *hook.arguments)
    rows, values = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not (isinstance(rows, Tensor) and rows.dim() == 2 and len(rows) in counts and rows.shape[1] == logits.shape[1]):
        found = f"the shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
        allowed = " or ".join(str((count, logits.shape[1])) for count in sorted(counts))
        raise StrategyError(f"Its hook must return logits of the shape {allowed}, or those and values, not {found}.")
    values = rows[:, :0] if values is None else values
    if not (isinstance(values, Tensor) and values.dim() == 2 and len(values) == len(rows)):
        raise StrategyError(
            f"Its hook's values must be a tensor with a row for each of its {len(rows)} rows of logits."
        )
    return rows.to(logits), values.to(logits)


def _groups(steps: list[Step], most_rows: int) -> Iterator[list[Step]]:
    group, rows = list[Step](), 0
    for step in steps:
        if group and rows + step.predicted > most_rows:
            yield group
            group, rows = [], 0
        group.append(step)
        rows += step.predicted
    yield group
