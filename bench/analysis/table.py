"""The figures of `diffulex report`: means and deviations over seeds, and each row against a baseline."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from diffulex.console.terminal import printable
from diffulex.contract.errors import UsageError, unknown, warn

from ..store import Record
from .collect import Result, Row, run_folders
from .compare import keyed
from .figures import COUNTER, MEASURES, SPEEDS, STEP, View, figures_of
from .fingerprint import MODEL, SEED
from .names import key_named, short, split_step
from .printing import label, shown
from .repeats import main_figures
from .statistics import mean_and_deviation, paired_test
from .sweep import curves, joined

AGAINST = {
    "speedup": ("speedup",),
    "difference": ("accuracy_difference", "difference_low", "difference_high"),
    "p": ("mcnemar_p",),
}
"""The columns that a baseline adds, with the figures behind each."""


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
    key = key_named(name, {key for row in rows for key in row.results[0].facts}, "setting")
    try:
        values = [text, yaml.safe_load(text)]
    except yaml.YAMLError:
        values = [text]
    return [row for row in rows if any(facts.get(key, ()) in values for facts in (row.facts, row.results[0].facts))]


def figure_names(rows: Sequence[Row]) -> list[str]:
    every = (figures_of(result.figures) for row in rows for result in row.results)
    return list(dict.fromkeys(name for each in every for name in each if each[name] is not None))


def usual_figures(rows: Sequence[Row], *, counters: bool) -> list[str]:
    shares = [name for row in rows for result in row.results for name in main_figures(result.figures)]
    known = figure_names(rows)
    measured = [name for name in MEASURES if name in (*known, *SPEEDS) and name not in ("nfe", "positions_computed")]
    own = [name for name in known if counters and name.startswith(COUNTER)]
    return list(dict.fromkeys(["accuracy", *shares, *measured, *own]))


def view_of(
    rows: Sequence[Row],
    baseline: Row | None,
    columns: Sequence[str],
    xs: Sequence[str],
    ys: Sequence[str],
    labels: Sequence[str],
) -> View:
    """From the words of the command. Each must name something that these rows have."""
    figures, settings = figure_names(rows), list(dict.fromkeys(key for row in rows for key in row.facts))
    if baseline is None and (word := next((word for word in columns if word in AGAINST), None)):
        raise UsageError(f"The column {word} needs --baseline.")
    numbers = [key for key in settings if any(type(row.name.get(key)) in (int, float) for row in rows)]
    values = [shown(value) for row in rows for value in row.facts.values()]
    values += [split_step(value)[0] for value in values]
    known = [*map(short, settings + figures), *values, *tasks_of(rows), *AGAINST, "seeds", STEP]
    texts = {}
    for name, equals, text in (word.partition("=") for word in labels):
        if not equals:
            raise UsageError(f"--label takes NAME=TEXT, not {name!r}.")
        if name not in known:
            raise unknown("name for --label", name, dict.fromkeys(each for each in known if each[:1].isalpha()))
        texts[name] = printable(" ".join(text.split()))
    return View(
        [key_named(word, [*settings, "seeds", *figures, *AGAINST], "column") for word in columns],
        [key_named(word, [*numbers, *figures, STEP], "x axis") for word in xs] or View.xs,
        [key_named(word, figures, "y axis") for word in ys] or View.ys,
        texts,
    )


def cells(row: Row, baseline: Row | None) -> dict[str, Record]:
    """The figures of each of the row's tasks."""
    found = {}
    for task, results in row.tasks.items():
        found[task] = _over_seeds([figures_of(result.figures) for result in results])
        if baseline is not None and task in baseline.tasks:
            ours, theirs = found[task], _over_seeds([figures_of(each.figures) for each in baseline.tasks[task]])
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


def as_sweep(rows: Sequence[Row], view: View) -> Record:
    """The rows as the points and curves that a plot takes. Curves run along an x that is a setting."""
    points: list[Record] = []
    for row in rows:
        for result in row.results:
            low, high = result.figures["accuracy_interval"] or (None, None)
            swept = _with_step(row.name) if STEP in view.xs else row.name
            swept = swept | {SEED: result.seed} | ({"task": result.task} if len(tasks_of(rows)) > 1 else {})
            points.append(figures_of(result.figures) | {"swept": swept, "accuracy_low": low, "accuracy_high": high})
    along = next((x for x in view.xs if any(x in point["swept"] for point in points)), None)
    if STEP in view.xs and not any(STEP in point["swept"] for point in points):
        raise UsageError("--x step needs models or adapters whose folders are named by it, as checkpoint-500 is.")
    if along is None and "tpf" in view.xs and list(view.ys) == ["accuracy"]:
        found = curves(points)["curves"]
    else:
        found = joined({i: p for i, p in enumerate(points) if any(p.get(y) is not None for y in view.ys)}, along)
    if not found or not (along or set(view.xs) & set(figure_names(rows))):
        raise UsageError(f"There is nothing to plot: no run has both {view.ys[0]} and {view.xs[0]}. Try --x and --y.")
    return {"points": points, "curves": found}


def _with_step(settings: Record) -> Record:
    for key in ("engine.lora_path", MODEL):
        name, step = split_step(settings.get(key) or "")
        if step is not None:
            return settings | {key: name, STEP: step}
    return settings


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
        "tokens_per_second": None
        if any(each.get("kl") is not None for each in summaries)
        else ratio(tokens, "seconds"),
        "positions_per_token": ratio(positions, "tokens"),
    }


def _over_seeds(figures: Sequence[Record]) -> Record:
    found: dict[str, Any] = {"seeds": len(figures)}
    for name in dict.fromkeys(name for each in figures for name in each):
        absent = 0 if name.startswith(COUNTER) else None
        known = [value for each in figures if (value := each.get(name, absent)) is not None]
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
