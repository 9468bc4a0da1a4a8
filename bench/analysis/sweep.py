"""What a sweep ends with: its curves and their AUP, and a CSV."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from types import NoneType

from .. import store
from ..store import SWEEP, Record
from .figures import View, further_figures
from .fingerprint import SEED
from .names import named
from .printing import label, swept_keys
from .repeats import main_figures
from .statistics import aup, aup_points
from .summary import with_counts

_FIGURES = (
    *("samples", "errors", "unparsed", "accuracy", "accuracy_low", "accuracy_high"),
    *("tpf", "mean_tpf", "tokens_per_second", "positions_per_token"),
    *("tokens", "nfe", "seconds", "steps", "positions_computed"),
)
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_TASK_KEYS = ("task", "eval.dataset_name", "eval.dataset_data_files")


def conclude(root: Path, summaries: Sequence[Record]) -> Record:
    """Write sweep.json and sweep.csv, and give what the first one holds, with names in place of paths."""
    record, further = store.read_record(root / SWEEP), dict[str, float]()
    for point, summary in zip(record["points"], summaries, strict=True):
        low, high = summary["accuracy_interval"] or (None, None)
        figures = with_counts(summary) | {"accuracy_low": low, "accuracy_high": high}
        own = main_figures(summary) | further_figures(summary)
        point.update({name: figures[name] for name in _FIGURES} | own)
        further |= own
    settings = named([point["swept"] for point in record["points"]])
    points = [point | {"swept": swept} for point, swept in zip(record["points"], settings, strict=True)]
    record |= curves(points)
    store.write_record(root / SWEEP, record)
    keys, names = swept_keys(points), [*_FIGURES, *further, "folder"]
    rows = ([*map(point["swept"].get, keys), *map(point.get, names)] for point in points)
    store.write_csv(root / "sweep.csv", [[*keys, *names], *rows])
    return record | {"points": points}


def title_of(summaries: Sequence[Record], view: View) -> str:
    model, *others = dict.fromkeys(view.label(Path(summary["model"]["name"]).name) for summary in summaries)
    tasks = ", ".join(dict.fromkeys(view.label(summary["settings"]["eval.dataset_name"]) for summary in summaries))
    return f"Task {tasks}" if others else f"Model {model}, task {tasks}"  # the legend tells several models apart


def task_of(point: Record) -> str:
    return label({key: value for key, value in point["swept"].items() if key in _TASK_KEYS})


def by_setting(points: Iterable[Record]) -> list[list[Record]]:
    """The points that differ only by seed, together."""
    settings: dict[str, list[Record]] = {}
    for point in points:
        settings.setdefault(label(fixed(point, None)), []).append(point)
    return list(settings.values())


def fixed(point: Record, along: str | None) -> Record:
    """The settings that a point shares with the rest of its curve."""
    return {key: value for key, value in point["swept"].items() if key not in (along, SEED)}


def joined(points: Mapping[int, Record], along: str | None = None) -> list[Record]:
    """A curve joins the points that differ in one number only. Unless that is given, each method has its own."""
    numbers = [
        key
        for key in swept_keys(points.values())
        if key != SEED and all(type(point["swept"].get(key)) in (int, float, NoneType) for point in points.values())
    ]
    # What all methods have, such as a block size, is less likely to be what trades accuracy for speed.
    numbers.sort(
        key=lambda key: (not key.endswith("accept_threshold"), all(key in p["swept"] for p in points.values()))
    )
    methods = {i: label({k: v for k, v in fixed(p, None).items() if k not in numbers}) for i, p in points.items()}
    found: dict[str, Record] = {}
    for index, point in points.items():
        if along is None:
            own = [points[other]["swept"] for other in points if methods[other] == methods[index]]
            key = next((key for key in numbers if key in point["swept"] and len({s.get(key) for s in own}) > 1), None)
        else:
            key = None if point["swept"].get(along) is None else along
        name = label(fixed(point, key))
        found.setdefault(f"{name} {key}", {"label": name, "along": key, "points": []})["points"].append(index)
    return list(found.values())


def curves(points: Sequence[Record]) -> Record:
    """Those of accuracy over tokens per forward, with their AUP. Seeds are averaged first. A task has its own y_max."""
    found = joined({i: point for i, point in enumerate(points) if point["accuracy"] is not None and point["tpf"]})
    tasks = [task_of(points[curve["points"][0]]) for curve in found]
    places = [
        [
            (fmean(point["tpf"] for point in seeds), 100 * fmean(point["accuracy"] for point in seeds))
            for seeds in by_setting(points[index] for index in curve["points"])
        ]
        for curve in found
    ]
    for curve, task, own in zip(found, tasks, places, strict=True):
        best = max(y for its, other in zip(tasks, places, strict=True) if its == task for _, y in other)
        curve |= {"settings": len(own), "aup": aup(own, best), "y_max": best, "points_in_aup": len(aup_points(own))}
    return {"along": next((curve["along"] for curve in found if curve["along"]), SEED), "curves": found}
