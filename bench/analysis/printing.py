"""What the commands print."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from diffulex.console.terminal import printable, shell_word

from ..store import Record
from .figures import COUNTER, View, further_figures
from .summary import with_counts


def label(swept: Mapping[str, Any]) -> str:
    return " ".join(f"{shown(key.rpartition('.')[2])}={shown(value)}" for key, value in swept.items())


def swept_keys(points: Iterable[Record]) -> list[str]:
    """A point lacks the keys that its strategy has no option for."""
    return list(dict.fromkeys(key for point in points for key in point["swept"]))


def repeat_keys(points: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(key for point in points for key in point if key.startswith(("pass@", "maj@"))))


def shown(value: Any) -> str:
    """As it would be written in a config."""
    bare = isinstance(value, str) and value and value.isprintable() and value == value.strip()
    return value if bare else printable(json.dumps(value, ensure_ascii=False))


def resume_command(folder: Path) -> str:
    # An override would take these for a quoted string, a home folder and no value.
    is_misread = str(folder).startswith(("'", '"', "~")) or str(folder) == "null"
    return "diffulex bench " + shell_word(f"eval.resume={folder.absolute() if is_misread else folder}")


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def accuracy(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None or interval is None:
        return "-"
    return f"{100 * value:.1f}% ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def further_columns(records: Sequence[Record]) -> list[list[str]]:
    """For each of the `further_figures` that any record has, its heading and each record's value."""
    columns = []
    for key in dict.fromkeys(k for each in records for k in each if k.startswith((COUNTER, "kl", "agreement"))):
        heading, _, factor, digits, _ = View().measure(key)
        columns.append([heading, *(number(factor * each[key], digits) if key in each else "-" for each in records)])
    return columns


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], more: Sequence[Sequence[str]] = ()) -> None:
    """`more` are further columns, each led by its heading."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in (*header, *(column[0] for column in more)):
        table.add_column(printable(title), overflow="fold")
    for index, row in enumerate(rows, 1):
        table.add_row(*map(printable, (*row, *(column[index] for column in more))))
    # In a pipe or a log, no value is wrapped.
    Console(width=None if sys.stdout.isatty() else 10_000, markup=False, highlight=False, emoji=False).print(table)


def print_plan(swept: Mapping[str, Any], settings: Mapping[str, tuple[Any, str]], prompt: str, ids: list[int]) -> None:
    if swept:
        print(f"== {label(swept)}")
    print_table(
        ["setting", "value", "origin"], ([key, shown(value), origin] for key, (value, origin) in settings.items())
    )
    start, rule = ", ".join(map(str, ids[:4])), "-" * 40
    print(f"\nThe first prompt, between the rules ({len(ids)} tokens, starting {start}):")
    print(rule, printable(prompt), rule, sep="\n")


def print_run(summary: Record) -> None:
    tasks = summary["tasks"]
    groups = {name: group for name, group in summary["groups"].items() if group["metrics"]}
    shown_tasks = tasks | groups
    is_a_groups = groups.get(summary["settings"]["eval.dataset_name"], {}).get("accuracy") is not None
    if len(tasks) > 1 and not is_a_groups:
        shown_tasks["all"] = {**summary, "metric": ""}
    rows = (
        [name, t["metric"], str(t["samples"]), accuracy(t["accuracy"], t["accuracy_interval"]), str(t["unparsed"])]
        for name, t in shown_tasks.items()
    )
    print_table(["task", "metric", "samples", "accuracy (95%)", "unparsed"], rows)
    print()
    if len(tasks) == 1:
        (only,) = tasks.values()
        others = {key: value for key, value in only["metrics"].items() if key != only["metric"]}
        for key, value in others.items():
            unparsed = only["unparsed_by_filter"].get(key.rpartition(",")[2])
            note = f", {unparsed} unparsed" if unparsed else ""
            print(printable(f"{key}: {f'{value:.4f}' if isinstance(value, float) else value}{note}"))
    for name, group in groups.items():
        for key in (key for key in group["metrics"] if key != group["metric"]):
            print(printable(f"{name} {key}: {group['metrics'][key]:.4f}"))
    for name, task in tasks.items():
        if outcomes := task.get("outcomes"):
            print(printable(f"Programs of {name}: {', '.join(f'{key} {count}' for key, count in outcomes.items())}"))
        if figures := task["repeats"]:
            *passes, vote = figures
            listed = [key for k, key in enumerate(passes, 1) if k.bit_count() == 1 or k == len(passes)]
            text = ", ".join(f"{key} {figures[key]:.1%}" for key in (*listed, vote))
            print(text if len(tasks) == 1 else f"{printable(name)} {text}")
    if summary["tpf"] is not None:
        print(
            f"tpf {summary['tpf']:.2f} (mean over requests {summary['mean_tpf']:.2f}), "
            f"{number(summary['tokens_per_second'], 1)} tokens/s, "
            f"{number(summary['positions_per_token'], 1)} positions computed per token"
        )
        counts = "{steps} steps in {nfe} forwards, which computed {positions_computed} positions"
        print(counts.format_map(with_counts(summary)))
        reasons = ", ".join(f"{reason} {count}" for reason, count in summary["finish_reasons"].items())
        print(f"{summary['tokens']} tokens in {summary['seconds']:.1f} s, finished by {reasons}")
    for heading, text in further_columns([further_figures(summary)]):
        print(printable(f"Mean {heading}: {text}"))
    if summary["likelihood_seconds"]:
        print(f"Log-likelihoods took {summary['likelihood_seconds']:.1f} s")
    if "demo" in tasks and summary["settings"]["eval.dataset_data_files"] is None:
        print("The demo task holds synthetic word problems. This is not a GSM8K score.")
    if summary.get("published"):
        print(printable(against_published(summary)))


def against_published(summary: Record) -> str:
    published = summary["published"]
    theirs = f"The published score is {100 * published['accuracy']:g}% ({published['source']})."
    if published["changed"]:
        return f"{theirs} It doesn't apply to this run, which changes {', '.join(published['changed'])}."
    if summary["errors"] or summary["accuracy"] is None:
        return f"{theirs} It doesn't apply to this run, which has not scored every sample."
    low, high = summary["accuracy_interval"]
    verdict = "within" if low <= published["accuracy"] <= high else "outside"
    text = f"{theirs} It lies {verdict} this run's 95% interval, {accuracy(summary['accuracy'], (low, high))}."
    if script := published["to_follow_script"]:
        words = " ".join(shell_word(f"{key}={shown(value)}") for key, value in script.items())
        text += f"\nThe authors' script differs from this recipe. To follow it, add: {words}"
    return text


def print_sweep(sweep: Record) -> None:
    keys, several = swept_keys(sweep["points"]), repeat_keys(sweep["points"])
    rows = (
        [
            *(shown(point["swept"].get(key, "-")) for key in keys),
            accuracy(point["accuracy"], (point["accuracy_low"], point["accuracy_high"])),
            *(f"{point[name]:.1%}" if name in point else "-" for name in several),
            number(point["tpf"]),
            number(point["tokens_per_second"], 1),
            number(point["positions_per_token"], 1),
            *(str(point[name]) for name in ("steps", "nfe", "positions_computed")),
        ]
        for point in sweep["points"]
    )
    names = [key.rpartition(".")[2] for key in keys]
    speeds = ("tpf", "tokens/s", "positions/token", "steps", "forwards", "positions")
    print_table([*names, "accuracy (95%)", *several, *speeds], rows, further_columns(sweep["points"]))
    print()
    for curve in sweep["curves"]:
        print(
            f"AUP {curve['aup']:.1f}{' at ' if curve['label'] else ''}{curve['label']} "
            f"(y_max {curve['y_max']:.1f}, from {curve['points_in_aup']} of {curve['settings']} points)"
        )
    if not sweep["curves"]:
        print("No AUP and no plot: no point has both an accuracy and generated tokens.")
