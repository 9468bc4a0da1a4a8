"""The figures that a table or a plot can show, and a user's choice among them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..store import Record
from .names import short

SPEEDS = ("tpf", "tokens_per_second", "positions_per_token")
STEP, COUNTER = "step", "counters."


class Measure(NamedTuple):
    heading: str
    axis: str
    factor: int = 1
    digits: int = 2
    best: Callable[[Iterable[float]], float] | None = None


MEASURES = {
    "accuracy": Measure("accuracy (%)", "Accuracy (%)", 100, 1, max),
    "word_perplexity": Measure("perplexity/word", "Perplexity per word", 1, 2, min),
    "bits_per_byte": Measure("bits/byte", "Bits per byte", 1, 3, min),
    "kl": Measure("KL (nats)", "KL divergence (nats)", 1, 4, min),
    "agreement": Measure("agreement (%)", "Equal top tokens (%)", 100, 1, max),
    "tpf": Measure("tokens/forward", "Tokens per forward", 1, 2, max),
    "tokens_per_second": Measure("tokens/s", "Tokens per second", 1, 1, max),
    "positions_per_token": Measure("positions/token", "Positions computed per token", 1, 1, min),
    "nfe": Measure("forwards", "Forwards", 1, 0, min),
    "positions_computed": Measure("positions", "Positions computed", 1, 0, min),
}
_OTHERS = {
    "speedup": Measure("speed-up", "", 1, 2, max),
    "difference": Measure("difference (95%)", ""),
    STEP: Measure(STEP, "Training step"),
}


@dataclass(frozen=True)
class View:
    """Without `columns`, a table has the usual ones. A plot has a panel for each x and y."""

    columns: Sequence[str] = ()
    xs: Sequence[str] = SPEEDS
    ys: Sequence[str] = ("accuracy",)
    labels: Mapping[str, str] = field(default_factory=dict)

    def label(self, name: str) -> str:
        return self.labels.get(name, name)

    def measure(self, key: str) -> Measure:
        """Of a figure or a setting."""
        name = short(key)
        is_share = "@" in key and not key.startswith(COUNTER)  # such as pass@4
        usual = Measure(f"{name} (%)", f"{name} (%)", 100, 1, max) if is_share else Measure(name, name)
        found = (MEASURES | _OTHERS).get(key, usual)
        return found._replace(heading=self.labels.get(name, found.heading), axis=self.labels.get(name, found.axis))


def figures_of(summary: Record) -> Record:
    """All that a run, or one task of it, has to show."""
    task = next(iter(summary["tasks"].values())) if len(summary.get("tasks", ())) == 1 else summary
    known = {key.partition(",")[0]: value for key, value in task.get("metrics", {}).items()} | summary
    found = {name: known[name] for name in MEASURES if name in known}
    return found | (summary.get("repeats") or {}) | further_figures(summary)


def further_figures(summary: Record) -> Record:
    """What only some runs have: the distance from the exact forward, and a strategy's counters."""
    compared = {name: summary[name] for name in ("kl", "agreement") if summary.get(name) is not None}
    return compared | {COUNTER + name: value for name, value in summary.get("counters", {}).items()}
