"""How two runs differ: in their settings, question by question, and beyond chance or not."""

from collections import Counter
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError

from .. import store
from ..store import FORMAT, SAMPLES, SUMMARY, Record
from . import printing
from .figures import further_figures
from .fingerprint import changes, fingerprint, printed
from .statistics import paired_test

_FIGURES = ("samples", "errors", "accuracy", "accuracy_interval", "tpf", "tokens_per_second", "positions_per_token")


def compare(first: Path, second: Path) -> Record:
    """Questions are paired by their content, so the runs may order or prompt them differently."""
    (summary_a, lines_a), (summary_b, lines_b) = _read(first), _read(second)
    by_task = any(len({sample["task"] for sample in lines}) > 1 for lines in (lines_a, lines_b))
    samples_a, samples_b = keyed(lines_a, by_task), keyed(lines_b, by_task)
    pairs = [
        (a, b) for key, a in samples_a.items() if (b := samples_b.get(key)) and None not in (a["score"], b["score"])
    ]
    if not pairs:
        raise UsageError(f"{first} and {second} have no scored question in common.")
    ours, theirs = fingerprint(summary_a, [summary_b]), fingerprint(summary_b, [summary_a])
    differences = {key: [printed(key, each.get(key)) for each in (ours, theirs)] for key in changes(ours, theirs)}
    for name in summary_a["hardware"] | summary_b["hardware"]:
        if (pair := [each["hardware"].get(name) for each in (summary_a, summary_b)])[0] != pair[1]:
            differences[f"hardware.{name}"] = pair
    return {
        "format": FORMAT,
        "runs": [
            {"folder": str(folder), **{name: summary[name] for name in _FIGURES}, "unpaired": len(samples) - len(pairs)}
            | further_figures(summary)
            for folder, summary, samples in ((first, summary_a, samples_a), (second, summary_b, samples_b))
        ],
        "differences": differences,
        "paired": len(pairs),
        "changed_responses": sum((a["response"], a["answer"]) != (b["response"], b["answer"]) for a, b in pairs),
        **paired_test([b["score"] - a["score"] for a, b in pairs]),
        "flipped": [
            {"task": a["task"], "doc": a["doc"], "target": a["target"]}
            | {name: [a[name], b[name]] for name in ("index", "score", "answer", "response")}
            for a, b in pairs
            if a["score"] != b["score"]
        ],
    }


def _read(path: Path) -> tuple[Record, list[Record]]:
    summary = read_summary(folder := path.parent if path.name in (SUMMARY, SAMPLES) else path)
    return summary, read_samples(folder, summary)


def read_summary(folder: Path) -> Record:
    if not (folder / SUMMARY).is_file():
        if (folder / store.RUN).is_file():
            raise UsageError(f"{folder} is unfinished. To complete it: {printing.resume_command(folder)}")
        inside = sorted(folder.glob(f"*/{SUMMARY}"))
        hint = f" Name one of the runs in it, such as {inside[-1].parent}." if inside else ""
        raise UsageError(f"{folder} is not a run's folder: it has no {SUMMARY}.{hint}")
    return store.read_record(folder / SUMMARY)


def read_samples(folder: Path, summary: Record) -> list[Record]:
    samples = store.read_lines(folder / SAMPLES)
    if len(samples) != (expected := summary["samples"] + summary["errors"]):
        raise UsageError(f"{folder / SAMPLES} holds {len(samples)} samples, but its summary counts {expected}.")
    return samples


def keyed(samples: list[Record], by_task: bool) -> dict[tuple[str, int], Record]:
    """A question that occurs several times pairs in order. Tasks can share questions, hence `by_task`."""
    found, seen = {}, Counter[str]()
    for sample in samples:
        question = sample["doc_hash"] + (sample["task"] if by_task else "")
        found[question, seen[question]] = sample
        seen[question] += 1
    return found


def print_comparison(result: Record, most_flips: int) -> None:
    runs = dict(zip("AB", result["runs"], strict=True))
    printing.print_table(
        ["run", "folder", "accuracy (95%)", "tpf", "tokens/s", "positions/token"],
        (
            [
                name,
                run["folder"],
                printing.accuracy(run["accuracy"], run["accuracy_interval"]),
                printing.number(run["tpf"]),
                printing.number(run["tokens_per_second"], 1),
                printing.number(run["positions_per_token"], 1),
            ]
            for name, run in runs.items()
        ),
        printing.further_columns(result["runs"]),
    )
    print()
    if differences := result["differences"]:
        rows = (
            [key, *(_brief(each, 12 if "hash" in key else 200) for each in pair)] for key, pair in differences.items()
        )
        printing.print_table(["what differs", "A", "B"], rows)
    else:
        print("The settings, code, data, versions and hardware are the same.")
    if flipped := result["flipped"][:most_flips]:
        print()
        printing.print_table(["sample", "better in", "A's answer", "B's answer", "question"], map(_flip_row, flipped))
    if more := len(result["flipped"]) - len(flipped):
        print(f"{more} more flipped. --flips N lists them.")
    low, high = (100 * end for end in result["interval"])
    print(f"\n{result['paired']} paired questions, {result['changed_responses']} with another response.")
    for name, run in runs.items():
        if run["unpaired"]:
            print(f"{run['unpaired']} samples of {name} are left out: they failed, or the other run lacks them.")
    print(f"B - A: {100 * result['accuracy_difference']:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f}).")
    verdict = "beyond chance" if result["mcnemar_p"] < 0.05 else "within chance"
    print(
        f"B gains {result['gained']} and loses {result['lost']}: "
        f"p = {result['mcnemar_p']:.3g}, {verdict} at the 5% level."
    )


def _flip_row(flip: Record) -> list[str]:
    texts = [value for value in flip["doc"].values() if isinstance(value, str)]
    question = next((text for text in texts if " " in text), flip["task"])
    return [
        "/".join(map(str, dict.fromkeys(flip["index"]))),
        "B" if flip["score"][1] > flip["score"][0] else "A",
        *(_brief(answer, 16) for answer in flip["answer"]),
        _brief(question, 60),
    ]


def _brief(value: Any, most: int) -> str:
    text = printing.shown(value)
    return text if len(text) <= most else text[: most - 3] + "..."
