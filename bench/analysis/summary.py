"""From a run's samples to its figures."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from ..store import Record
from .repeats import repeated
from .statistics import wilson_interval


def generates(sample: Record) -> bool:
    return "token_ids" in sample["requests"][0]


def quality(samples: Sequence[Record]) -> Record:
    """A failed sample is counted, and is neither right nor wrong."""
    scores = [sample["score"] for sample in samples if sample["error"] is None]
    known = bool(scores) and None not in scores
    return {
        "samples": len(scores),
        "errors": len(samples) - len(scores),
        "accuracy": fmean(scores) if known else None,
        "accuracy_interval": list(wilson_interval(scores)) if known else None,
        "repeats": repeated(samples),
    }


def speed(samples: Sequence[Record]) -> Record:
    """Only generated tokens count, as the engine counted them: never the prompt's, the EOS, or re-encoded text."""
    written = [sample for sample in samples if generates(sample)]
    requests = [request for sample in written if sample["error"] is None for request in sample["requests"]]
    tokens, nfe = sum(len(request["token_ids"]) for request in requests), sum(request["nfe"] for request in requests)
    seconds = max((sample["elapsed"] for sample in written), default=0.0)
    positions = sum(request["positions_computed"] for request in requests)
    reasons = Counter(request["finish_reason"] for sample in written for request in sample["requests"])
    counters = dict.fromkeys(name for request in requests for name in request.get("counters", ()))
    compared = [step for request in requests for step in request.get("divergences") or ()]
    return {
        "tpf": tokens / nfe if requests else None,
        "mean_tpf": fmean(len(request["token_ids"]) / request["nfe"] for request in requests) if requests else None,
        "tokens_per_second": tokens / seconds
        if requests and not compared
        else None,  # the exact forwards took time too
        "positions_per_token": positions / tokens if tokens else None,
        "tokens": tokens,
        "nfe": nfe,
        "steps": sum(request.get("steps", request["nfe"]) for request in requests),  # see `with_counts`
        "positions_computed": positions,
        "seconds": seconds,
        "likelihood_seconds": max((sample["elapsed"] for sample in samples if not generates(sample)), default=0.0),
        "preemptions": sum(request["preemptions"] for sample in samples for request in sample["requests"]),
        "finish_reasons": dict(reasons.most_common()),
        "counters": {name: fmean(each.get("counters", {}).get(name, 0) for each in requests) for name in counters},
        **{name: fmean(step[name] for step in compared) if compared else None for name in ("kl", "agreement")},
    }


def with_counts(summary: Record) -> Record:
    """The first release stored neither count. It had no speculation, so each of its forwards was one step."""
    positions = round((summary["positions_per_token"] or 0) * summary["tokens"])
    return {"steps": summary["nfe"], "positions_computed": positions} | summary


def metrics(samples: Sequence[Record], aggregation: Mapping[str, Callable[[list[Any]], Any]]) -> Record:
    """Each of a task's metrics under each filter, aggregated as the task says."""
    values: dict[str, list[Any]] = {}
    for sample in samples:
        for key, value in sample["metrics"].items():
            values.setdefault(key, []).append(value)
    return {key: aggregation.get(key.rpartition(",")[0], fmean)(values[key]) for key in values}
