"""Intervals, tests and scores over the results of runs."""

import itertools
import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, pvariance, stdev

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(scores: Sequence[float], weights: Sequence[float] | None = None) -> tuple[float, float]:
    """The 95% interval of a mean of scores from 0 to 1. For fractional scores it errs on the wide side.

    Scores with unequal weights count as fewer: Kish's effective size.
    """
    n = len(scores) if weights is None else math.fsum(weights) ** 2 / math.fsum(weight**2 for weight in weights)
    mean = fmean(scores, weights)
    centre, shrink = mean + _Z**2 / (2 * n), 1 + _Z**2 / n
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2))
    return max(0.0, min(mean, (centre - half) / shrink)), min(1.0, max(mean, (centre + half) / shrink))


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of a mean paired difference, after Bonett and Price (2012).

    It is Wald's with one more pair flipped each way, which keeps its coverage when few questions flip.
    """
    padded = [*differences, 1.0, -1.0]
    mean, half = fmean(padded), _Z * math.sqrt(pvariance(padded) / len(padded))
    return max(-1.0, mean - half), min(1.0, mean + half)


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    """The sample deviation, which one value doesn't have."""
    return fmean(values), stdev(values) if len(values) > 1 else None


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value."""
    flips = gained + lost
    return min(1.0, 2 * sum(math.comb(flips, k) for k in range(min(gained, lost) + 1)) / 2**flips)


def aup_points(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of (tpf, accuracy in percent), those within 5 points of the least parallel one, by rising tpf."""
    ordered = sorted(points, key=lambda point: (point[0], -point[1]))
    return [(tpf, accuracy) for tpf, accuracy in ordered if accuracy >= ordered[0][1] - 5 - 1e-9]


def aup(points: Iterable[tuple[float, float]], best: float) -> float:
    """Accuracy under parallelism, as the d3LLM leaderboard defines it. `best` is its y_max."""
    kept = aup_points(points)
    weighted = [(tpf, y * min(1.0, math.exp(-3 * (1 - y / best))) if y else 0.0) for tpf, y in kept]
    area = sum((r2 - r1) * (y1 + y2) / 2 for (r1, y1), (r2, y2) in itertools.pairwise(weighted))
    return kept[0][0] * kept[0][1] + area
