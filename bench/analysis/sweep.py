"""What a sweep ends with: its curves and their AUP, a CSV and a plot."""

from collections.abc import Sequence
from pathlib import Path

from .. import store
from ..store import SWEEP, Record
from .report import label, swept_keys
from .statistics import aup, aup_points
from .summary import with_counts

_FIGURES = (
    *("samples", "errors", "unparsed", "accuracy", "accuracy_low", "accuracy_high"),
    *(
        "tpf",
        "mean_tpf",
        "tokens_per_second",
        "positions_per_token",
        "tokens",
        "nfe",
        "seconds",
        "steps",
        "positions_computed",
    ),
)
_TASK_KEYS = ("task", "eval.dataset_name", "eval.dataset_data_files")


def conclude(root: Path, summaries: Sequence[Record]) -> Record:
    """Write sweep.json, sweep.csv and sweep.png, and give what the first one holds."""
    record = store.read_record(root / SWEEP)
    for point, summary in zip(record["points"], summaries, strict=True):
        low, high = summary["accuracy_interval"] or (None, None)
        figures = with_counts(summary) | {"accuracy_low": low, "accuracy_high": high}
        point.update({name: figures[name] for name in _FIGURES})
    record |= curves(record["points"])
    store.write_record(root / SWEEP, record)
    keys = swept_keys(record["points"])
    rows = ([*map(p["swept"].get, keys), *(p[name] for name in _FIGURES), p["folder"]] for p in record["points"])
    store.write_csv(root / "sweep.csv", [[*keys, *_FIGURES, "folder"], *rows])
    if record["curves"]:
        from .plot import draw

        models = ", ".join(dict.fromkeys(Path(summary["model"]["name"]).name for summary in summaries))
        tasks = ", ".join(dict.fromkeys(summary["settings"]["eval.dataset_name"] for summary in summaries))
        draw(record, f"Model {models}, task {tasks}", root / "sweep.png")
    return record


def curves(points: Sequence[Record]) -> Record:
    """A curve joins the points that differ in one key only: a threshold if one is swept, or else the first number.

    Accuracies on different tasks share no curve and no y_max.
    """
    keys = swept_keys(points)
    numeric = [key for key in keys if all(isinstance(point["swept"].get(key), int | float | None) for point in points)]
    along = next((key for key in keys if key.endswith("accept_threshold")), (numeric or keys)[0])
    members: dict[tuple[str, str], list[int]] = {}
    best: dict[str, float] = {}
    for index, point in enumerate(points):
        if point["accuracy"] is not None and point["tpf"]:
            task = label({key: value for key, value in point["swept"].items() if key in _TASK_KEYS})
            name = label({key: value for key, value in point["swept"].items() if key != along or key in _TASK_KEYS})
            members.setdefault((task, name), []).append(index)
            best[task] = max(best.get(task, 0), 100 * point["accuracy"])
    places = {i: (points[i]["tpf"], 100 * points[i]["accuracy"]) for indices in members.values() for i in indices}
    found = [
        {
            "label": name,
            "points": indices,
            "aup": aup([places[index] for index in indices], best[task]),
            "y_max": best[task],
            "points_in_aup": len(aup_points(places[index] for index in indices)),
        }
        for (task, name), indices in members.items()
    ]
    return {"along": along, "curves": found}
