"""All that is used of lm-eval's private interfaces. They are why pyproject.toml bounds its version."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

__all__ = ["BUILT_IN", "Entry", "Kind", "filters_of", "load_yaml", "replace_in_task"]

BUILT_IN = Path(lm_eval.tasks.__file__).parent


def filters_of(task: ConfigurableTask) -> list[FilterEnsemble]:
    return task._filters


def replace_in_task(folder: str, **functions: Callable[..., Any]) -> None:
    """In the utils.py of one of lm-eval's own task folders, if it is loaded. A fork's file gets the same name."""
    module = sys.modules.get(f"lm_eval.tasks.{folder}.utils")
    if module and Path(str(module.__file__)).resolve().is_relative_to(BUILT_IN.resolve()):
        vars(module).update(functions)
