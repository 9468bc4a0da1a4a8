"""Stored runs as the rows of a table: those that differ only by seed or by task go together."""

import functools
import itertools
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError, warn

from .. import store
from ..store import RUN, SAMPLES, SUMMARY, Record
from .compare import read_samples, read_summary
from .fingerprint import MODEL, SCORER, SEED, STRATEGY, Part, changes, fingerprint, is_given, printed
from .names import named
from .printing import label, resume_command, shown
from .summary import speed, with_counts

_ACROSS = (SEED, "eval.dataset_name")
"""What the results of one row differ in."""
_UNLIKE = {
    "data_hash": "come from different data",
    "prompt_hash": "have different prompts",
    SCORER: "are defined differently",
}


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
    """The run's fingerprint, with the scorers of these tasks only."""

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
        runs.append(Run(folder, summary := read_summary(folder)))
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
    results = [result for run in runs for result in _results(run, [each.summary for each in runs])]
    # Each task has a prompt, a metric and limits of its own, so those set rows apart only within a task.
    within = {key for own in _split(results, lambda each: each.task) for key in _telling(own)}
    keys = [key for key in _telling(results) if key in within or key.startswith(("engine.", "model."))]
    shared = {key for key in keys if key.startswith(("engine.", "model.", "eval."))}

    def fits(result: Result, other: Result) -> bool:
        apart = _apart(result.facts, other.facts)
        return not apart if result.task == other.task else shared.isdisjoint(apart)

    rows: list[Row] = []
    for result in results:
        row = next((row for row in rows if all(fits(result, other) for other in row.results)), None)
        if row is None:
            rows.append(row := Row({}))
        own = {key: result.facts[key] for key in (MODEL, STRATEGY, *keys) if key in result.facts}
        row.facts = {key: _brief(key, value) for key, value in own.items()} | row.facts
        if first := next((each for each in row.tasks.get(result.task, ()) if each.seed == result.seed), None):
            warn(f"{result.run.folder} repeats the setting and the seed of {first.run.folder}, and is left out.")
        else:
            row.tasks.setdefault(result.task, []).append(result)
    _name_paths(rows)
    names = _telling_keys(rows)
    for row in rows:
        row.name = {key: row.facts[key] for key in names if key in row.facts}
    _warn_of_unlike(rows)
    return rows


def _name_paths(rows: Sequence[Row]) -> None:
    first: dict[tuple[str, str], str] = {}
    for row in rows:  # a strategy is one, wherever its file lay
        strategy, code = row.facts[STRATEGY], row.results[0].facts["model.strategy_hash"]
        row.facts[STRATEGY] = first.setdefault((strategy.rpartition(":")[2], code), strategy)
    for row, facts in zip(rows, named([row.facts for row in rows]), strict=True):
        row.facts = facts


def _apart(a: Record, b: Record) -> list[str]:
    """Why results with these fingerprints are not one setting's."""
    return [
        key for key, part in changes(a, b).items() if part in (Part.GENERATING, Part.SCORING) and key not in _ACROSS
    ]


def _telling(results: Sequence[Result]) -> list[str]:
    """The keys that set any of them apart. Where a hash does, so does the path of what was hashed."""
    every = {key: value for result in results for key, value in result.facts.items()}
    pairs = [(every, each.facts) for each in results]
    pairs += [(own[0].facts, each.facts) for own in _split(results, lambda each: each.seed) for each in own]
    found = {key for a, b in pairs if _apart(a, b) for key in changes(a, b) if key.startswith(("engine.", "eval."))}
    found.update(key for a, b in pairs for key in _apart(a, b))
    return [key for key in every if key in found and key not in _ACROSS]


def _brief(key: str, value: Any) -> Any:
    return printed(key, value)[:12] if key.endswith("_hash") and value is not None else value


def _results(run: Run, others: Sequence[Record]) -> Iterator[Result]:
    def facts(members: Iterable[str]) -> Record:
        scorers = {task: own for task, own in summary.get("scorers", {}).items() if task in members}
        return fingerprint(summary | {"scorers": scorers}, others)

    summary = run.summary
    tasks, groups = summary["tasks"], summary.get("groups", {})
    names = list(dict.fromkeys(filter(None, map(str.strip, summary["settings"]["eval.dataset_name"].split(",")))))
    if len(names) == 1:
        yield Result(run, names[0], list(tasks), with_counts(summary), facts(tasks))
        return
    scored = {name: groups[name] for name in names if groups.get(name, {}).get("accuracy") is not None}
    covered = {member for group in scored.values() for member in group["members"]}
    for name, figures in (scored | {name: tasks[name] for name in tasks if name not in covered}).items():
        members = figures.get("members", [name])
        own = speed([sample for sample in run.samples if sample["task"] in members])
        if own["tpf"] is not None:  # the tasks ran side by side, so none has a time of its own
            own["tokens_per_second"] = summary["tokens_per_second"]
        yield Result(run, name, members, figures | own, facts(members))


def _telling_keys(rows: Sequence[Row]) -> list[str]:
    """What the user set differently, and then whatever else it takes to tell the rows apart."""
    varying = _varying(row.facts for row in rows)
    summaries = [result.run.summary for row in rows for result in row.results]
    keys = [key for key in varying if key in (MODEL, STRATEGY) or any(is_given(each, key) for each in summaries)]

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
    for other in results:
        if keys := [key for key in changes(results[0].facts, other.facts) if key.startswith("versions.")]:
            names = ", ".join(key.partition(".")[2] for key in keys)
            warn(f"The runs come from different versions of {names}, such as {_folders(results[0], other)}.")
            break
    for first, *others in _split(results, lambda each: each.task):
        unlike = ((key, other) for key in _UNLIKE for other in others if key in _apart(first.facts, other.facts))
        for key, other in itertools.islice(unlike, 1):
            warn(f"The runs of {shown(first.task)} {_UNLIKE[key]}, such as {_folders(first, other)}.")


def _folders(*results: Result) -> str:
    return " and ".join(str(result.run.folder) for result in results)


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
