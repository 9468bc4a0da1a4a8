"""Intervals, tests and scores over the results of runs."""

import itertools
import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

import numpy as np
from scipy import integrate, optimize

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


def paired_test(differences: Sequence[float]) -> dict[str, Any]:
    """One test of the questions' mean difference: its p-value for 0, and the means that it doesn't reject at 5%.

    The bounds are those of Learned-Miller and Thomas (2019), which need no assumption but that a difference lies
    from -1 to 1. If each is -1, 0 or 1, the p-value is that of McNemar's exact test.
    """
    values, mean = np.array(differences, dtype=float), fmean(differences)
    return {
        "accuracy_difference": mean,
        "interval": [_lower_bound(values), -_lower_bound(-values)],
        "gained": int(np.sum(values > 0)),
        "lost": int(np.sum(values < 0)),
        "mcnemar_p": min(1.0, float(f"{2 * _one_sided_p(values if mean > 0 else -values, 0):.12g}")),
    }


def _lower_bound(values: np.ndarray) -> float:
    def excess(mean: float) -> float:
        return _one_sided_p(values, mean) - 0.025

    least = -1 + 1e-9
    return -1.0 if excess(least) >= 0 else optimize.brentq(excess, least, values.mean(), xtol=1e-9)


def _one_sided_p(values: np.ndarray, mean: float) -> float:
    """The chance that the values and one more of -1, under uniformly random weights, average at most `mean`.

    Such weights are exponential variables over their sum, so this is the chance that a weighted sum of those is
    positive. Its moment-generating function is inverted along a path through the saddle point, which keeps the digits
    of a small chance. The path bends to the right, where the integrand dies out before it can oscillate.
    """
    if values.max() <= mean:
        return 1.0
    scales, counts = np.unique((mean - np.append(values, -1)) / (mean + 1), return_counts=True)  # the largest is 1
    saddle = optimize.brentq(lambda s: s * np.sum(counts * scales / (1 - s * scales)) - 1, 0, 1 - 1e-9)
    width = (np.sum(counts * (scales / (1 - saddle * scales)) ** 2) + saddle**-2) ** -0.5
    t = np.arange(0, 24, 1 / 12)
    s, ds = saddle + width * (1j * np.sinh(t) + (np.cosh(t) - 1) / 4), width * (1j * np.cosh(t) + np.sinh(t) / 4)
    terms = 1 - np.outer(s, scales)
    log_mgf = -np.sum(counts * (np.log(abs(terms)) + 1j * np.angle(terms)), axis=1)  # a complex log is slow near 1
    return float(integrate.trapezoid(np.exp(log_mgf) * ds / s, t).imag / np.pi)


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    """The sample deviation, which one value doesn't have."""
    return fmean(values), stdev(values) if len(values) > 1 else None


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
