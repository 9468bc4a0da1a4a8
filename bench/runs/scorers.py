"""A task's part of the fingerprint: its definition as it was loaded, with the code that the definition names."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from diffulex.plugins.files import own_files
from diffulex.plugins.imports import find

from ..tasks import Document, digest
from ..tasks.execution import passes
from ..tasks.private import filters_of

# These are labels, or say where the documents lie, or count among the run's settings.
_LEFT_OUT = ("task", "tag", "metadata", "dataset_", "custom_dataset", "process_docs", "generation_kwargs", "num_")


def scorers_of(documents: Iterable[Document]) -> dict[str, dict[str, str]]:
    """For each task, a hash of each of its fields. It is the same wherever the task's files lie."""
    code_of = functools.cache(_code_of)  # a group's tasks share their modules, which may import hundreds more

    def described(value: Any) -> Any:
        if isinstance(value, functools.partial):
            return described([value.func, value.args, value.keywords])
        if callable(value):
            named = value if hasattr(value, "__qualname__") else type(value)
            return [named.__qualname__, code_of(named.__module__ or "")]
        if dataclasses.is_dataclass(value):
            return described(vars(value))
        if isinstance(value, Mapping):
            return {str(key): described(each) for key, each in value.items()}
        return [described(each) for each in value] if isinstance(value, list | tuple) else value

    return {
        name: {key: digest(described(value))[:16] for key, value in _fields(document).items() if value}
        for name, document in {each.task.task_name: each for each in documents}.items()
    }


def _fields(document: Document) -> dict[str, Any]:
    task = document.task
    fields = {key: value for key, value in vars(task.config).items() if not key.startswith(_LEFT_OUT)}
    fields = {key: value for key, value in fields.items() if not key.endswith(("_split", "fewshot_config"))}
    # A YAML file gives a registered filter or aggregation by name, and only the task knows the code behind it.
    fields["code"] = [type(task).__mro__, [each.filters for each in filters_of(task)], task.aggregation()]
    fields["groups"] = [group.aggregate_metric_list for group in document.groups]
    if task.config.unsafe_code:
        fields["code"].append(passes)
    if task.config.num_fewshot:
        formats = {key: value for key, value in vars(task.fewshot_cfg).items() if key not in ("split", "process_docs")}
        fields["examples"] = [formats, digest(list(task.sampler.df))]
    return fields


def _code_of(module: str) -> list[str]:
    """A library's code goes by its version. Without names, since lm-eval names a task's module by its path."""
    sources = list(own_files(module).values())
    if module.startswith("diffulex.") and (ours := find(module)) and ours.path:
        sources.append(Path(ours.path).read_bytes())
    return sorted(hashlib.sha256(source).hexdigest() for source in sources)
