"""A sweep's accuracy against tokens per forward, tokens per second and the positions computed for each token."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation

from diffulex.console.terminal import printable

from ..store import Record
from .printing import shown
from .statistics import mean_and_deviation
from .sweep import SEED, by_setting, task_of

_PANELS = {
    "tpf": "Tokens per forward",
    "tokens_per_second": "Tokens per second",
    "positions_per_token": "Positions computed per token",
}
_MARKERS = "osD^vPX"
_LEGEND_CHARACTERS = 130
"""What fits across the figure."""


def draw(sweep: Record, title: str, paths: Sequence[Path]) -> None:
    # Publishers refuse Type 3 fonts, which are the default. TeX, which a matplotlibrc can turn on, would obey labels.
    with matplotlib.rc_context({"pdf.fonttype": 42, "text.usetex": False}):
        figure = compose(sweep, title)
        for path in paths:
            figure.savefig(path)


def compose(sweep: Record, title: str) -> Figure:
    """A row of panels for each task, with its legend below it."""
    tasks: dict[str, list[Record]] = {}
    for curve in sweep["curves"]:
        tasks.setdefault(task_of(sweep["points"][curve["points"][0]]), []).append(curve)
    legends = [[_legend(curve) for curve in curves] for curves in tasks.values()]
    widest = max(len(line) for texts in legends for text in texts for line in text.splitlines())
    across = max(1, min(4, _LEGEND_CHARACTERS // (widest + 8)))
    heights = [3.8 + 0.23 * -(-sum(text.count("\n") + 1 for text in texts) // across) for texts in legends]
    figure = Figure(figsize=(12, sum(heights) + 0.4), dpi=130, layout="constrained")
    parts = figure.subfigures(len(tasks), 1, height_ratios=heights, squeeze=False)[:, 0]
    labels: list[Annotation] = []
    for part, curves, texts in zip(parts, tasks.values(), legends, strict=True):
        panels = part.subplots(1, len(_PANELS), sharey=True)
        settings = [by_setting([sweep["points"][index] for index in curve["points"]]) for curve in curves]
        for axes, (name, text) in zip(panels, _PANELS.items(), strict=True):
            lines = [_curve(axes, name, own, number, sweep["along"], labels) for number, own in enumerate(settings)]
            axes.set_xlabel(text, fontsize=11)
            axes.margins(x=0.1, y=0.08)
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel("Accuracy (%)", fontsize=11)
        part.legend(lines, texts, loc="outside lower center", ncols=across, frameon=False)
    counts = {
        len(seeds) for curve in sweep["curves"] for seeds in by_setting(sweep["points"][i] for i in curve["points"])
    }
    notes = [f"Labels give {sweep['along'].rpartition('.')[2]}."] if labels else []
    notes += ["Bands and capped bars are one deviation over seeds."] * (max(counts) > 1)
    notes += ["Plain bars are 95% intervals."] * (1 in counts)
    figure.suptitle(_literal(textwrap.fill(" ".join([f"{title}.", *notes]), _LEGEND_CHARACTERS)), fontsize=11)
    figure.draw_without_rendering()
    _thin_out(labels)
    return figure


def _curve(
    axes: Axes, name: str, settings: Sequence[Sequence[Record]], number: int, along: str, labels: list[Annotation]
) -> Line2D:
    """`settings` holds, for each place on the curve, a point for each seed."""
    colour, places = f"C{number}", []
    for seeds in settings:
        x, x_spread = mean_and_deviation([point[name] for point in seeds])
        y, y_spread = mean_and_deviation([100 * point["accuracy"] for point in seeds])
        if y_spread is None:
            axes.vlines(x, 100 * seeds[0]["accuracy_low"], 100 * seeds[0]["accuracy_high"], color=colour, alpha=0.4)
        else:
            axes.errorbar(x, y, y_spread, x_spread, fmt="none", color=colour, alpha=0.5, capsize=2, linewidth=1)
        if along in seeds[0]["swept"] and along != SEED:
            value = _literal(textwrap.shorten(shown(seeds[0]["swept"][along]), 40, placeholder="..."))
            labels.append(axes.annotate(value, (x, y), (4, 4), textcoords="offset points", fontsize=9, color=colour))
        places.append((x, y, y_spread or 0.0))
    xs, ys, spreads = zip(*sorted(places), strict=True)
    if any(spreads):
        low, high = ([y + sign * spread for y, spread in zip(ys, spreads, strict=True)] for sign in (-1, 1))
        axes.fill_between(xs, low, high, color=colour, alpha=0.15, linewidth=0)
    return axes.plot(xs, ys, marker=_MARKERS[number % len(_MARKERS)], markersize=5, color=colour)[0]


def _legend(curve: Record) -> str:
    return _literal(textwrap.fill(f"{curve['label']}  AUP {curve['aup']:.0f}".strip(), _LEGEND_CHARACTERS - 10))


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
