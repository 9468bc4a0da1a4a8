"""A sweep's curves: by default, accuracy against three measures of cost."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation

from diffulex.console.terminal import printable

from ..store import Record
from .figures import MEASURES, STEP, View
from .names import short
from .printing import shown
from .statistics import mean_and_deviation
from .sweep import by_setting, fixed, task_of

_MARKERS = "osD^vPX"
_CHARACTERS_PER_INCH = 10
_SELF_EVIDENT = ("strategy", "model_path", "lora_path", "task")
"""The settings whose values need no key in a legend."""


def draw(sweep: Record, title: str, paths: Sequence[Path], view: View) -> None:
    # Publishers refuse Type 3 fonts, which are the default. TeX, which a matplotlibrc can turn on, would obey labels.
    with matplotlib.rc_context({"pdf.fonttype": 42, "text.usetex": False}):
        figure = compose(sweep, title, view)
        for path in paths:
            figure.savefig(path)


def compose(sweep: Record, title: str, view: View) -> Figure:
    """For each task, a column of panels for each x, a row for each y, and a legend below them."""
    points, tasks = sweep["points"], dict[str, list[Record]]()
    for curve in sweep["curves"]:
        own = by_setting(points[index] for index in curve["points"])
        tasks.setdefault(task_of(own[0][0]), []).append(curve | {"settings": own})
    xs = [x for x in view.xs if any(_value(point, x) is not None for point in points)]
    width = 3.7 * len(xs) + 0.9
    room = int(width * _CHARACTERS_PER_INCH)
    legends = [[textwrap.fill(_legend(curve, view), room - 8) for curve in curves] for curves in tasks.values()]
    widest = max(len(line) for texts in legends for text in texts for line in text.split("\n"))
    across = max(1, min(4, room // (widest + 8)))
    depths = [-(-sum(text.count("\n") + 1 for text in texts) // across) for texts in legends]
    heights = [0.7 + 3.1 * len(view.ys) + 0.23 * depth for depth in depths]
    figure = Figure(figsize=(width, sum(heights) + 0.4 * bool(title)), dpi=130, layout="constrained")
    parts = figure.subfigures(len(tasks), 1, height_ratios=heights, squeeze=False)[:, 0]
    labels: list[Annotation] = []
    for part, curves, texts in zip(parts, tasks.values(), legends, strict=True):
        panels = part.subplots(len(view.ys), len(xs), sharex="col", sharey="row", squeeze=False)
        for axes, (y, x) in zip(panels.flat, itertools.product(view.ys, xs), strict=True):
            lines = [_curve(axes, x, y, curve, number, view, labels) for number, curve in enumerate(curves)]
            axes.set_xlabel(_literal(view.measure(x).axis), fontsize=11)
            axes.set_ylabel(_literal(view.measure(y).axis), fontsize=11)
            axes.label_outer()
            axes.locator_params("x", nbins=6, integer=x == STEP)
            axes.margins(x=0.1, y=0.08)
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        if any(texts):
            part.legend(lines, [*map(_literal, texts)], loc="outside lower center", ncols=across, frameon=False)
    counts = {len(seeds) for curves in tasks.values() for curve in curves for seeds in curve["settings"]}
    notes = ["Bands and capped bars are one deviation over seeds."] * (max(counts) > 1)
    notes += ["Plain bars are 95% intervals."] * (1 in counts and "accuracy" in view.ys)
    if title:
        figure.suptitle(_literal(textwrap.fill(" ".join([f"{title.rstrip('.')}.", *notes]), room)), fontsize=11)
    figure.draw_without_rendering()
    _thin_out(labels)
    return figure


def _value(point: Record, name: str) -> Any:
    return point.get(name, point["swept"].get(name))


def _curve(
    axes: Axes, across: str, up: str, curve: Record, number: int, view: View, labels: list[Annotation]
) -> Line2D:
    def spread(seeds: Sequence[Record], name: str) -> tuple[float, float | None]:
        values = [view.measure(name).factor * each for point in seeds if (each := _value(point, name)) is not None]
        return mean_and_deviation(values) if values else (math.nan, None)  # which is not drawn

    colour, along, places = f"C{number}", curve["along"], []
    for seeds in curve["settings"]:
        (x, x_spread), (y, y_spread) = spread(seeds, across), spread(seeds, up)
        if math.isnan(x) and across not in MEASURES and along is None:  # a baseline without this setting or counter
            return axes.axhline(y, color=colour, linestyle="--", linewidth=1)
        if math.isnan(x + y):
            continue
        if y_spread is not None:
            axes.errorbar(x, y, y_spread, x_spread, fmt="none", color=colour, alpha=0.5, capsize=2, linewidth=1)
        elif up == "accuracy":
            axes.vlines(x, 100 * seeds[0]["accuracy_low"], 100 * seeds[0]["accuracy_high"], color=colour, alpha=0.4)
        if along not in (None, across):
            value = _literal(view.label(shown(seeds[0]["swept"][along]).replace("-", "\N{MINUS SIGN}")))
            labels.append(axes.annotate(value, (x, y), (4, 4), textcoords="offset points", fontsize=9, color=colour))
        places.append((x, y, y_spread or 0.0))
    xs, ys, spreads = np.reshape(sorted(places), (-1, 3)).T
    if spreads.any():
        axes.fill_between(xs, ys - spreads, ys + spreads, color=colour, alpha=0.15, linewidth=0)
    return axes.plot(xs, ys, marker=_MARKERS[number % len(_MARKERS)], markersize=5, color=colour)[0]


def _legend(curve: Record, view: View) -> str:
    along, words = curve["along"], []
    for key, value in fixed(curve["settings"][0][0], along).items():
        is_evident = short(key) in _SELF_EVIDENT and value is not None
        words.append(("" if is_evident else f"{view.label(short(key))}=") + view.label(shown(value)))
    if along is not None and [along] != list(view.xs):
        words.append(f"by {view.label(short(along))}")
    return ", ".join(words + ([f"AUP {curve['aup']:.0f}"] if "aup" in curve else []))


def _thin_out(labels: list[Annotation]) -> None:
    """Where points crowd, keep the first label. The table has them all."""
    kept: list[Annotation] = []
    for label in labels:
        if label.get_window_extent().padded(1).count_overlaps([other.get_window_extent() for other in kept]):
            label.remove()
        else:
            kept.append(label)


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")
