"""What a sweep ends with: its curves and their AUP, and a CSV."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from .. import store
from ..store import SWEEP, Record
from .printing import label, repeat_keys, swept_keys
from .repeats import main_figures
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
SEED = "eval.seed"
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_TASK_KEYS = ("task", "eval.dataset_name", "eval.dataset_data_files")


def conclude(root: Path, summaries: Sequence[Record]) -> Record:
    """Write sweep.json and sweep.csv, and give what the first one holds."""
    record = store.read_record(root / SWEEP)
    for point, summary in zip(record["points"], summaries, strict=True):
        low, high = summary["accuracy_interval"] or (None, None)
        figures = with_counts(summary) | {"accuracy_low": low, "accuracy_high": high}
        point.update({name: figures[name] for name in _FIGURES} | main_figures(summary))
    record |= curves(record["points"])
    store.write_record(root / SWEEP, record)
    keys = swept_keys(record["points"])
    names = [*_FIGURES, *repeat_keys(record["points"]), "folder"]
    rows = ([*map(point["swept"].get, keys), *map(point.get, names)] for point in record["points"])
    store.write_csv(root / "sweep.csv", [[*keys, *names], *rows])
    return record


def title_of(summaries: Sequence[Record]) -> str:
    models = ", ".join(dict.fromkeys(Path(summary["model"]["name"]).name for summary in summaries))
    tasks = ", ".join(dict.fromkeys(summary["settings"]["eval.dataset_name"] for summary in summaries))
    return f"Model {models}, task {tasks}"


def task_of(point: Record) -> str:
    return label({key: value for key, value in point["swept"].items() if key in _TASK_KEYS})


def by_setting(points: Iterable[Record]) -> list[list[Record]]:
    """The points that differ only by seed, together."""
    settings: dict[str, list[Record]] = {}
    for point in points:
        settings.setdefault(label({key: value for key, value in point["swept"].items() if key != SEED}), []).append(
            point
        )
    return list(settings.values())


def curves(points: Sequence[Record]) -> Record:
    """A curve joins the points that differ in one key only: a threshold if one is swept, or else the first number.

    Seeds are averaged first. Accuracies on different tasks share no curve and no y_max.
    """
    keys = [key for key in swept_keys(points) if key != SEED] or [SEED]
    numeric = [key for key in keys if all(isinstance(point["swept"].get(key), int | float | None) for point in points)]
    along = next((key for key in keys if key.endswith("accept_threshold")), (numeric or keys)[0])
    members: dict[tuple[str, str], list[int]] = {}
    for index, point in enumerate(points):
        if point["accuracy"] is not None and point["tpf"]:
            fixed = {
                key: value for key, value in point["swept"].items() if key not in (along, SEED) or key in _TASK_KEYS
            }
            members.setdefault((task_of(point), label(fixed)), []).append(index)
    places = {
        curve: [
            (fmean(point["tpf"] for point in seeds), 100 * fmean(point["accuracy"] for point in seeds))
            for seeds in by_setting(points[index] for index in indices)
        ]
        for curve, indices in members.items()
    }
    best = {task: max(y for (its, _), own in places.items() if its == task for _, y in own) for task, _ in places}
    found = [
        {
            "label": name,
            "points": members[task, name],
            "settings": len(own),
            "aup": aup(own, best[task]),
            "y_max": best[task],
            "points_in_aup": len(aup_points(own)),
        }
        for (task, name), own in places.items()
    ]
    return {"along": along, "curves": found}
