"""Which of a task's scores is reported as its accuracy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask

from diffulex.contract.errors import unknown

from .private import filters_of


class Headline(NamedTuple):
    """The metric and the filter whose mean is reported as accuracy."""

    metric: str | None
    filter: str

    def __str__(self) -> str:
        return f"{self.metric},{self.filter}" if self.metric else "none"

    def among(self, metrics: Mapping[str, Any]) -> Any:
        """Its value for one document. A metric may report under other names than its own, as pass_at_k does."""
        return metrics.get(self.metric, next(iter(metrics.values()), None)) if self.metric else None


def headline(task: ConfigurableTask, asked: str | None) -> Headline:
    """By default the first metric that is a mean of scores, under the filter that doesn't depend on a marker."""
    better = task.higher_is_better()
    metrics = [name for name, aggregate in task.aggregation().items() if aggregate is mean and better.get(name)]
    filters = [each.name for each in filters_of(task)]
    metric, chosen = next(iter(metrics), None), "flexible-extract" if "flexible-extract" in filters else filters[0]
    for part in map(str.strip, asked.split(",") if asked else ()):
        if part in metrics:
            metric = part
        elif part in filters:
            chosen = part
        else:
            raise unknown(f"metric or filter of {task.task_name},", part, metrics + filters)
    return Headline(metric, chosen)
