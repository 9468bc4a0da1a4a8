"""lm-eval's tasks, loaded and turned into prompts."""

import contextlib
import dataclasses
import hashlib
import io
import json
import logging
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jinja2 import UndefinedError
from lm_eval.api.group import Group
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask

from diffulex.console.logs import borrowed_logger
from diffulex.contract.errors import UsageError, warn

from ..config.settings import EvalOptions
from .catalog import manager_for, members
from .data import LocalData, with_local_data
from .data.fields import Fields
from .data.tables import Table
from .data.vetting import naming_the_row, vet_rows, vet_targets
from .derived import DERIVED
from .execution import local_code_eval
from .gold import vet_solutions
from .neighbours import importable
from .private import Entry, Kind, load_yaml
from .queries import OWN_SETTINGS


@dataclass(frozen=True, eq=False)
class Document:
    """One question, with the requests that it takes: one to generate, or one for each choice."""

    index: int
    """Its place in the run, counted over all tasks."""
    task: ConfigurableTask
    instances: list[Instance]
    groups: tuple[Group, ...] = ()
    """Those that its task belongs to, at any depth."""

    @property
    def content(self) -> dict[str, Any]:
        return self.instances[0].doc


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class _Loaded(NamedTuple):
    task: ConfigurableTask
    tables: Mapping[str, Table]
    """Its local data, if it has any."""


def load_documents(options: EvalOptions, render: Callable[..., str]) -> list[Document]:
    """The documents of all tasks, prompted as lm-eval's `simple_evaluate` would. `render` is the chat template."""
    # Some tasks shuffle their choices with the global generators. These seeds are lm-eval's.
    random.seed(0)
    np.random.seed(1234)
    tasks, groups = dict[str, _Loaded](), dict[str, Group]()
    for name in options.task_names:
        with _blamed_on(name, options):
            its_tasks, its_groups = _load(name, options)
        tasks, groups = tasks | its_tasks, groups | its_groups
    documents: list[Document] = []
    for name, (task, tables) in tasks.items():
        with _blamed_on(name, options):
            _set_examples(task, options)
            _pass_on_own_settings(task)
            vet_rows(task, tables, options)
            with naming_the_row(task, tables):
                _build_prompts(task, options, render)
        by_id: dict[int, list[Instance]] = {}
        for instance in task.instances:
            by_id.setdefault(instance.doc_id, []).append(instance)
        own = tuple(group for group in groups.values() if name in {each.task_name for each in group.get_all_tasks()})
        documents += [Document(index, task, each, own) for index, each in enumerate(by_id.values(), len(documents))]
    # Last, so that a scorer which draws from the global generators can't change a prompt.
    for name, (task, tables) in tasks.items():
        with _blamed_on(name, options):
            first = [each.instances[0] for each in documents if each.task is task]
            vet_targets(task, first, tables, options)
            vet_solutions(task, first, options)
    return documents


def _load(name: str, options: EvalOptions) -> tuple[dict[str, _Loaded], dict[str, Group]]:
    base, changes, data = DERIVED.get(name, (name, {}, None))
    manager = manager_for(base, options.include_path, also=DERIVED)
    index = manager.task_index
    if name in index:  # the user's own task may have the name of a derived one
        base, changes, data = name, {}, None
    data = options.dataset_data_files or data
    columns = {field: str(column) for field, column in (options.dataset_columns or {}).items()}
    below = dict(members(base, index))
    runs_code = any((definition or {}).get("unsafe_code") for definition in below.values())
    if runs_code and not options.confirm_run_unsafe_code:
        raise UsageError(
            f"The task {name} runs generated code on this machine. "
            "In a container or another place where that is safe, set eval.confirm_run_unsafe_code=true."
        )
    files = [index[member].yaml_path for member in below if member in index]
    with importable(filter(None, files)), local_code_eval() if runs_code else contextlib.nullcontext():
        if index[base].kind is Kind.TASK:
            definition = load_yaml(index[base].yaml_path) | {**changes, "task": name}
            definition = {key: definition[key] for key in definition if key not in ("tag", "group", "task_list")}
            if not (data or definition.keys() & {"dataset_path", "custom_dataset", "class"}):
                raise UsageError(f"The task {name} has no dataset_path, so give its data as eval.dataset_data_files.")
            local = with_local_data(definition, data, columns) if data else LocalData(definition, {})
            return {name: _Loaded(_built(local), local.tables)}, {}
        parts = _redirect(index, below, data, columns) if data else {}
        found = manager.load([name])
    for member, part in parts.items():
        if any(
            found["tasks"][member].config[key] != part.definition.get(key) for key in ("dataset_name", "test_split")
        ):
            raise UsageError(f"The group {name} gives {member} other data than its own, which a folder can't replace.")
    if not options.confirm_run_unsafe_code and any(task.config.unsafe_code for task in found["tasks"].values()):
        raise UsageError(f"The group {name} runs generated code, which needs eval.confirm_run_unsafe_code=true.")
    loaded = {key: _Loaded(task, parts[key].tables if parts else {}) for key, task in found["tasks"].items()}
    return loaded, found["groups"]


def _redirect(
    index: dict[str, Entry], names: Iterable[str], data: str, columns: Mapping[str, str]
) -> dict[str, LocalData]:
    """Make the index build each task among `names` on its own config of the local data set."""
    parts = {}
    for name in names:
        if name not in index or index[name].kind is Kind.PY_TASK:
            raise UsageError(f"eval.dataset_data_files can't stand in for the data of {name}, a group or a class.")
        if index[name].kind is Kind.TASK:
            parts[name] = with_local_data(load_yaml(index[name].yaml_path), data, columns, own_config=True)
            index[name] = dataclasses.replace(index[name], yaml_path=None, cfg=parts[name].definition)
    if len(sources := {str(part.definition.get("dataset_path")) for part in parts.values()}) > 1:
        raise UsageError(f"eval.dataset_data_files can't stand in for both {' and '.join(sorted(sources)[:2])}.")
    return parts


def _built(local: LocalData) -> ConfigurableTask:
    try:
        return ConfigurableTask(config=local.definition)
    except (UndefinedError, LookupError, AttributeError) as error:
        if not local.tables:
            raise
        # lm-eval tries a task's templates on its first document.
        raise local.tables["test"].blame(0, error, local.definition["task"]) from error


def _set_examples(task: ConfigurableTask, options: EvalOptions) -> None:
    shots = (task.config.num_fewshot or 0) if options.num_fewshot is None else options.num_fewshot
    task.set_config("num_fewshot", shots)
    task.set_fewshot_seed(options.seed)
    if shots:
        pool, from_scored = task.fewshot_docs(), _examples_are_scored(task)
        if (available := 0 if pool is None else len(pool) - from_scored) < shots:
            raise UsageError(
                f"The task {task.task_name} needs {shots} examples for each prompt, and has {available}. "
                "Lower eval.num_fewshot, or give a folder with train.jsonl as eval.dataset_data_files."
            )
        if from_scored:
            # Only then does lm-eval keep a question, and so its answer, out of its own prompt.
            task.fewshot_cfg.split = task.config.test_split
            lack = "no train.jsonl" if options.dataset_data_files else "no training split"
            warn(f"With {lack}, the {shots} examples of {task.task_name} are other questions of the test data.")


def _pass_on_own_settings(task: ConfigurableTask) -> None:
    """A field that is named as a setting is that setting, unless the task reads it for its prompt or its target."""
    if task.OUTPUT_TYPE == "generate_until" and (given := [name for name in OWN_SETTINGS if name in task.features]):
        read = Fields(vars(task.config), {}).names
        own = {name: name for name in given if name not in read}
        task.set_config("generation_kwargs", own | task.config.generation_kwargs)


def _build_prompts(task: ConfigurableTask, options: EvalOptions, render: Callable[..., str]) -> None:
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar has no switch
        task.build_all_requests(
            limit=options.dataset_limit,
            system_instruction=options.system_instruction,
            apply_chat_template=options.apply_chat_template,
            fewshot_as_multiturn=options.fewshot_as_multiturn,
            chat_template=render if options.apply_chat_template else None,
        )


def _examples_are_scored(task: ConfigurableTask) -> bool:
    config, split = task.config, task.fewshot_cfg.split
    if split is None and task.fewshot_cfg.samples is None:
        split = config.training_split or config.validation_split or config.test_split
    return split == (config.test_split or config.validation_split)


def _is_news(record: logging.LogRecord) -> bool:
    return not re.search("Custom kwargs can be passed|is defined, but .* using default", record.getMessage())


@contextlib.contextmanager
def _blamed_on(name: str, options: EvalOptions) -> Iterator[None]:
    """A task is someone else's templates, code and data set, and may raise anything."""
    try:
        with borrowed_logger("lm_eval.api.task") as logger:
            logger.addFilter(_is_news)
            yield
    except UsageError:
        raise
    except Exception as error:
        cause, data = f"{type(error).__name__}: {' '.join(str(error).split())}", options.dataset_data_files
        if isinstance(error, ImportError | AssertionError) and re.search(r"antlr|math_verify|\[math\]", cause):
            # lm-eval's advice would install an ANTLR that Hydra 1.3 can't run on.
            raise UsageError(
                f'The task {name} needs the math extra. In Diffulex\'s folder, run: pip install ".[math]"'
            ) from error
        hint = "" if data else " Without the Hub, give its data as eval.dataset_data_files."
        raise UsageError(f"The task {name} can't be loaded. {cause.rstrip('.')}.{hint}") from error
