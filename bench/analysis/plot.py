"""A sweep's accuracy against tokens per forward, tokens per second and the positions computed for each token."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.text import Annotation

from diffulex.terminal import printable

from ..store import Record
from .report import shown

_PANELS = {
    "tpf": "Tokens per forward",
    "tokens_per_second": "Tokens per second",
    "positions_per_token": "Positions computed per token",
}
_MARKERS = "osD^vP"


def draw(sweep: Record, title: str, path: Path) -> None:
    figure = Figure(figsize=(13, 4.2), dpi=130, layout="constrained")
    panels, labels = figure.subplots(1, len(_PANELS), sharey=True), []
    for axes, (name, text) in zip(panels, _PANELS.items(), strict=True):
        for number, curve in enumerate(sweep["curves"]):
            points, colour = sorted((sweep["points"][i] for i in curve["points"]), key=lambda p: p["tpf"]), f"C{number}"
            x, y = [point[name] for point in points], [100 * point["accuracy"] for point in points]
            low, high = ([100 * point[end] for point in points] for end in ("accuracy_low", "accuracy_high"))
            legend = _literal(f"{curve['label']}  AUP {curve['aup']:.0f}".strip())
            axes.vlines(x, low, high, color=colour, alpha=0.4)
            axes.plot(x, y, marker=_MARKERS[number % len(_MARKERS)], markersize=5, color=colour, label=legend)
            for point, place in zip(points, zip(x, y, strict=True), strict=True):
                value = _literal(shown(point["swept"][along]) if (along := sweep["along"]) in point["swept"] else "")
                labels.append(axes.annotate(value, place, (4, 4), textcoords="offset points", fontsize=8, color=colour))
        axes.set_xlabel(text)
        axes.margins(x=0.08, y=0.08)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Accuracy (%), with 95% intervals")
    panels[0].legend(frameon=False, fontsize=9)
    figure.suptitle(_literal(f"{title}. Labels give {sweep['along'].rpartition('.')[2]}."), fontsize=11)
    figure.draw_without_rendering()
    _thin_out(labels)
    figure.savefig(path)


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
