"""What /metrics reports."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from diffulex.contract.outputs import Stats

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
# By field of Stats: the name, and the help text.
_TOTALS = {
    "tokens": ("generated_tokens", "Visible tokens."),
    "steps": ("forwards", "Forwards of the model, each over a whole batch."),
    "nfe": ("nfe", "Predicting forwards, summed over requests."),
    "positions_computed": ("positions_computed", "Positions that went through the model."),
    "cached_tokens": ("cached_tokens", "Positions taken from the prefix cache."),
    "preemptions": ("preemptions", "Times that a request lost its pages to an older one."),
}
_LEVELS = {
    "running": ("requests_running", "Prompts in the batch."),
    "num_pages": ("pages", "K/V pages in the pool."),
    "pages_in_use": ("pages_in_use", "K/V pages held by requests."),
    "pages_idle": ("pages_idle", "K/V pages that only the prefix cache holds."),
}


class Metrics(Collector):
    def __init__(self, queue_depth: Callable[[], int]) -> None:
        self.stats = Stats()
        """The engine's, as of its latest step."""
        self.warm_up = Stats()
        """What the totals leave out."""
        self.rejections: Tally[str] = Tally(queue_full=0)
        self._queue_depth = queue_depth
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.latency = Histogram(
            "diffulex_request_latency_seconds",
            "From admission to an answer's end.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token = Histogram(
            "diffulex_time_to_first_token_seconds",
            "From admission to an answer's first settled token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.prompt_tokens = Counter("diffulex_prompt_tokens", "Prompt tokens of finished answers.", registry=registry)
        self.outcomes = Counter(
            "diffulex_requests", "Admitted prompts that have ended.", ["outcome"], registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        stats, warm_up = vars(self.stats), vars(self.warm_up)
        for field, (name, text) in _TOTALS.items():
            yield CounterMetricFamily(f"diffulex_{name}", text, stats[field] - warm_up[field])
        for field, (name, text) in _LEVELS.items():
            yield GaugeMetricFamily(f"diffulex_{name}", text, stats[field])
        yield GaugeMetricFamily("diffulex_queue_depth", "Open prompts that are not in the batch.", self._queue_depth())
        rejections = CounterMetricFamily("diffulex_rejections", "Requests that were turned away.", labels=["reason"])
        for reason, count in self.rejections.items():
            rejections.add_metric([reason], count)
        yield rejections
