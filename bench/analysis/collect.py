"""Stored runs as the rows of a table: those that differ only by seed or by task go together."""

import functools
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError, warn

from .. import store
from ..config.settings import COMMAND_LINE, OUTPUT_OPTIONS, with_defaults
from ..store import RUN, SAMPLES, SUMMARY, Record
from .compare import read_samples, read_summary
from .printing import label, resume_command, shown
from .summary import speed

MODEL, STRATEGY = "engine.model_path", "engine.decoding_strategy"
_NOT_SETTINGS = {f"eval.{name}" for name in (*OUTPUT_OPTIONS, "seed", "dataset_name")}
_PLACES = ("eval.dataset_data_files", "eval.dataset_columns", "eval.include_path")
"""Where the data lies. The same data in another place is the same setting, so its hash decides."""
_HASHES = ("weights_hash", "adapter_hash", "strategy_hash")
_PROMPTING = (
    *("num_fewshot", "apply_chat_template", "chat_template_kwargs", "fewshot_as_multiturn"),
    *("system_instruction", "add_bos_token", "extra_bos_token"),
)


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    summary: Record

    @functools.cached_property
    def samples(self) -> list[Record]:
        return read_samples(self.folder, self.summary)


@dataclass(frozen=True, eq=False)
class Result:
    """What one run gives for one task, or for one group of tasks."""

    run: Run
    task: str
    members: Sequence[str]
    figures: Record
    facts: Record
    """The settings, and the hashes of the files that they name."""

    @property
    def seed(self) -> int:
        return self.run.summary["seed"]

    @property
    def samples(self) -> list[Record]:
        return [sample for sample in self.run.samples if sample["task"] in self.members]


@dataclass(eq=False)
class Row:
    """One setting."""

    facts: Record
    tasks: dict[str, list[Result]] = field(default_factory=dict)
    """For each task, a result for each seed."""
    name: Record = field(default_factory=dict)
    """The facts that tell it from the other rows."""

    @property
    def results(self) -> list[Result]:
        return [result for results in self.tasks.values() for result in results]


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """The finished runs in these folders and below them, each once."""
    folders = {folder.resolve(): folder for path in paths for folder in run_folders(path)}
    runs = []
    for folder in folders.values():
        if not (folder / SUMMARY).is_file():
            warn(f"{folder} is unfinished, and is left out. To complete it: {resume_command(folder)}")
            continue
        runs.append(Run(folder, summary := read_summary(folder, ["seed", "tasks", "origins"])))
        if errors := summary["errors"]:
            warn(f"In {folder}, {errors} of {errors + summary['samples']} samples failed, and are left out.")
    if not runs:
        raise UsageError("None of these runs has finished.")
    return runs


def run_folders(path: Path) -> list[Path]:
    root = path.parent if path.is_file() and path.name in (RUN, SUMMARY, SAMPLES, store.SWEEP) else path
    if not root.is_dir():
        raise UsageError(f"{path} is not a folder." if path.exists() else f"{path} doesn't exist.")
    found = {file.parent for name in (RUN, SUMMARY) for file in root.rglob(name)}
    # A hidden folder is a run's first draft, or a launcher's.
    if not (kept := sorted(each for each in found if not any(p.startswith(".") for p in each.relative_to(root).parts))):
        raise UsageError(f"{path} holds no run: there is no {SUMMARY} in it or below it.")
    return kept


def rows_of(runs: Sequence[Run]) -> list[Row]:
    """In the order in which the settings first occur."""
    results = [result for run in runs for result in _results(run, _facts(run, runs))]
    # Each task has a prompt, a metric and limits of its own, so those set rows apart only within a task.
    within = [key for own in _split(results, lambda each: each.task) for key in _varying(each.facts for each in own)]
    overall = _varying(each.facts for each in results)
    keys = [key for key in overall if key in within or key.startswith(("engine.", "model."))]
    rows = []
    for own in _split(results, lambda each: _text([each.facts.get(key, ()) for key in keys if key not in _PLACES])):
        facts = own[0].facts
        rows.append(row := Row({key: facts[key] for key in (MODEL, STRATEGY, *keys) if key in facts}))
        for first, *again in _split(own, lambda each: (each.task, each.seed)):
            row.tasks.setdefault(first.task, []).append(first)
            for each in again:
                warn(f"{each.run.folder} repeats the setting and the seed of {first.run.folder}, and is left out.")
    names = _telling_keys(rows)
    for row in rows:
        row.name = {key: row.facts[key] for key in names if key in row.facts}
    _warn_of_unlike(rows)
    return rows


def _facts(run: Run, runs: Sequence[Run]) -> Record:
    settings, model = with_defaults(run.summary["settings"]), run.summary["model"]
    # An older run lacks the options that its strategy has gained since. A newer one shows their defaults.
    for other in (each.summary for each in runs if each.summary["settings"].get(STRATEGY) == settings.get(STRATEGY)):
        for key in (key for key in other["settings"] if key not in settings and key.startswith("engine.")):
            if other["origins"].get(key) == "default":
                settings[key] = other["settings"][key]
    hashes = {f"model.{name}": model.get(name) for name in _HASHES} | {"data_hash": run.summary["data_hash"]}
    facts = {key: value for key, value in settings.items() if key not in _NOT_SETTINGS}
    return facts | {key: value and value[:12] for key, value in hashes.items()}


def _results(run: Run, facts: Record) -> Iterator[Result]:
    summary = run.summary
    tasks, groups = summary["tasks"], summary.get("groups", {})
    names = list(dict.fromkeys(filter(None, map(str.strip, summary["settings"]["eval.dataset_name"].split(",")))))
    if len(names) == 1:
        yield Result(run, names[0], list(tasks), summary, facts)
        return
    scored = {name: groups[name] for name in names if groups.get(name, {}).get("accuracy") is not None}
    covered = {member for group in scored.values() for member in group["members"]}
    for name, figures in (scored | {name: tasks[name] for name in tasks if name not in covered}).items():
        members = figures.get("members", [name])
        own = speed([sample for sample in run.samples if sample["task"] in members])
        if own["tpf"] is not None:  # the tasks ran side by side, so none has a time of its own
            own["tokens_per_second"] = summary["tokens_per_second"]
        yield Result(run, name, members, figures | own, facts)


def _telling_keys(rows: Sequence[Row]) -> list[str]:
    """What the user set differently, and then whatever else it takes to tell the rows apart."""
    varying = _varying(row.facts for row in rows)
    origins = [result.run.summary["origins"] for row in rows for result in row.results]
    chosen = {key for each in origins for key, origin in each.items() if origin == COMMAND_LINE or ", line " in origin}
    keys = [key for key in varying if key in (MODEL, STRATEGY) or key in chosen - set(_PLACES)]

    def distinct(keys: Sequence[str]) -> int:
        return len({_text([row.facts.get(key, ()) for key in keys]) for row in rows})

    for key in varying:
        if distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    return keys or [MODEL, STRATEGY]


def _warn_of_unlike(rows: Sequence[Row]) -> None:
    results = [result for row in rows for result in row.results]
    machines = [result.run.summary["hardware"] for result in results]
    if keys := [key for key in _varying(machines) if all(key in machine for machine in machines)]:
        kinds = _split(results, lambda each: label({key: each.run.summary["hardware"][key] for key in keys}))
        cases = (
            f"{label({k: own[0].run.summary['hardware'][k] for k in keys})} in {own[0].run.folder}" for own in kinds
        )
        warn(f"The runs come from different hardware, so their speeds don't compare: {'; '.join(cases)}.")
    for own in _split(results, lambda each: each.task):
        task, by_data = shown(own[0].task), _split(own, lambda each: each.run.summary["data_hash"])
        if len(by_data) > 1:
            warn(f"The runs of {task} come from different data, such as {_examples(by_data)}.")
        if unlike := next(filter(None, map(_by_prompts, by_data)), None):
            warn(f"The runs of {task} have different prompts, such as {_examples(unlike)}.")


def _by_prompts(results: Sequence[Result]) -> list[list[Result]]:
    """The kinds of prompt, if there are several. The seed draws the examples, which makes no other kind."""
    if len({each.run.summary["prompt_hash"] for each in results}) == 1:
        return []
    alike = _split(results, lambda each: each.seed if each.facts.get("eval.num_fewshot") else None)
    splits = [_split(own, lambda each: each.run.summary["prompt_hash"]) for own in alike]
    splits.append(_split(results, lambda each: _text([each.facts.get(f"eval.{name}") for name in _PROMPTING])))
    return next((kinds for kinds in splits if len(kinds) > 1), [])


def _examples(kinds: Sequence[Sequence[Result]]) -> str:
    return " and ".join(str(own[0].run.folder) for own in kinds[:2])


def _split(results: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    parts: dict[Hashable, list[Result]] = {}
    for result in results:
        parts.setdefault(key(result), []).append(result)
    return list(parts.values())


def _varying(records: Iterable[Record]) -> list[str]:
    """A key that only some of them have varies too."""
    first, *others = records
    keys = dict.fromkeys(key for each in (first, *others) for key in each)
    return [key for key in keys if any(each.get(key, ()) != first.get(key, ()) for each in others)]


def _text(values: list[Any]) -> str:
    """Equal for equal values, such as 1 and 1.0."""
    return json.dumps([float(each) if type(each) is int else each for each in values], sort_keys=True)
