"""The figures of `diffulex report`: means and deviations over seeds, and each row against a baseline."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from diffulex.contract.errors import UsageError, unknown, warn

from ..store import Record
from .collect import STRATEGY, Result, Row, run_folders
from .compare import keyed
from .printing import label, shown
from .repeats import main_figures
from .statistics import mean_and_deviation, paired_test
from .sweep import SEED, curves

SPEEDS = ("tpf", "tokens_per_second", "positions_per_token")
PERPLEXITIES = ("word_perplexity", "bits_per_byte")


def tasks_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(task for row in rows for task in row.tasks))


def find_baseline(rows: Sequence[Row], words: Sequence[str]) -> Row:
    """Each word is a folder with runs of the row, or one of its settings as `key=value`."""
    found = list(rows)
    for word in words:
        if "=" in word and not Path(word).expanduser().exists():
            matching = _with_setting(rows, *word.split("=", 1))
        else:
            folders = {folder.resolve() for folder in run_folders(Path(word).expanduser())}
            matching = [row for row in rows if any(each.run.folder.resolve() in folders for each in row.results)]
        found = [row for row in found if row in matching]
    if len(found) != 1:
        choices = "; ".join(label(row.name) for row in found or rows)
        raise UsageError(
            f"--baseline must pick one row, and {' '.join(words)} fits {len(found)}. Pick from: {choices}."
        )
    return found[0]


def _with_setting(rows: Sequence[Row], name: str, text: str) -> list[Row]:
    keys = {key for row in rows for key in row.results[0].facts}
    names = {key.rpartition(".")[2]: key for key in keys} | {key: key for key in keys} | {"strategy": STRATEGY}
    if name not in names:
        raise unknown("setting", name, names)
    try:
        values = [text, yaml.safe_load(text)]
    except yaml.YAMLError:
        values = [text]
    return [row for row in rows if row.results[0].facts.get(names[name], ()) in values]


def cells(row: Row, baseline: Row | None) -> dict[str, Record]:
    """The figures of each of the row's tasks."""
    found = {}
    for task, results in row.tasks.items():
        found[task] = _over_seeds([_figures(result.figures) for result in results])
        if baseline is not None and task in baseline.tasks:
            ours, theirs = found[task], _over_seeds([_figures(each.figures) for each in baseline.tasks[task]])
            known = ours["tokens_per_second"] is not None and theirs["tokens_per_second"]
            ours["speedup"] = ours["tokens_per_second"] / theirs["tokens_per_second"] if known else None
            if row is not baseline:
                ours |= _paired(baseline.tasks[task], results)
    return found


def overall(row: Row) -> Record:
    """The figures over all samples of all tasks, from the seeds that ran them all."""
    seeds = set.intersection(*({result.seed for result in results} for results in row.tasks.values()))
    runs = [dict.fromkeys(result.run for result in row.results if result.seed == seed) for seed in sorted(seeds)]
    return _over_seeds([_pooled([run.summary for run in own]) for own in runs]) if runs else {}


def as_sweep(rows: Sequence[Row]) -> Record:
    """The rows as the points and curves that a plot takes."""
    points = []
    for row in rows:
        for result in row.results:
            low, high = result.figures["accuracy_interval"] or (None, None)
            swept = row.name | {SEED: result.seed} | ({"task": result.task} if len(tasks_of(rows)) > 1 else {})
            points.append(_figures(result.figures) | {"swept": swept, "accuracy_low": low, "accuracy_high": high})
    return {"points": points} | curves(points)


def _figures(summary: Record) -> Record:
    task = next(iter(summary["tasks"].values())) if len(summary.get("tasks", ())) == 1 else summary
    metrics = {key.partition(",")[0]: value for key, value in task.get("metrics", {}).items()}
    perplexities = {name: metrics[name] for name in PERPLEXITIES if name in metrics}
    return {name: summary[name] for name in ("accuracy", *SPEEDS)} | main_figures(summary) | perplexities


def _pooled(summaries: Sequence[Record]) -> Record:
    if len(summaries) == 1:
        return {name: summaries[0][name] for name in ("accuracy", *SPEEDS)}

    def ratio(above: float, below: str) -> float | None:
        return above / total if (total := sum(each[below] for each in summaries)) else None

    scored = all(each["accuracy"] is not None for each in summaries)
    tokens = sum(each["tokens"] for each in summaries)
    positions = sum((each["positions_per_token"] or 0) * each["tokens"] for each in summaries)
    return {
        "accuracy": ratio(sum(each["accuracy"] * each["samples"] for each in summaries), "samples") if scored else None,
        "tpf": ratio(tokens, "nfe"),
        "tokens_per_second": ratio(tokens, "seconds"),
        "positions_per_token": ratio(positions, "tokens"),
    }


def _over_seeds(figures: Sequence[Record]) -> Record:
    found: dict[str, Any] = {"seeds": len(figures)}
    for name in dict.fromkeys(name for each in figures for name in each):
        known = [each[name] for each in figures if each.get(name) is not None]
        found[name], found[f"{name}_sd"] = mean_and_deviation(known) if known else (None, None)
    return found


def _paired(baseline: Sequence[Result], results: Sequence[Result]) -> Record:
    before, after = _scores(baseline), _scores(results)
    if not (differences := [after[key] - before[key] for key in before if key in after]):
        if before and after:
            where = f"{results[0].run.folder} has no question of {shown(results[0].task)}"
            warn(f"{where} in common with the baseline, and so no paired test.")
        return {}
    test = paired_test(differences)
    low, high = test.pop("interval")
    return {"paired": len(differences), **test, "difference_low": low, "difference_high": high}


def _scores(results: Sequence[Result]) -> dict[tuple[str, int], float]:
    """Each question's mean over the seeds. Counted once for each seed, it would pass for more evidence than it is."""
    scores: dict[tuple[str, int], list[float]] = {}
    for result in results:
        for key, sample in keyed(result.samples, by_task=True).items():
            if sample["score"] is not None:
                scores.setdefault(key, []).append(sample["score"])
    return {key: fmean(own) for key, own in scores.items()}
