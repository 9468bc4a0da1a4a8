"""All that is used of lm-eval's private interfaces. They are why pyproject.toml bounds its version."""

from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

__all__ = ["Entry", "Kind", "filters_of", "load_yaml"]


def filters_of(task: ConfigurableTask) -> list[FilterEnsemble]:
    return task._filters
