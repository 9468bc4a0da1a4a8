"""Scores over several answers to each question: pass@k and the majority vote."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from ..store import Record


def verdicts(sample: Record) -> list[Record]:
    """The `answer`, `score`, `metrics` and `unparsed` of each repeat."""
    return sample.get("repeats") or [sample]


def pass_at(k: int, scores: Sequence[float]) -> float:
    """The mean, over all ways to pick k of the scores, of the best that was picked.

    For scores of 0 and 1 this is the unbiased estimator of Chen et al. (2021), 1 - C(wrong, k) / C(n, k).
    """
    ranked, left = np.sort(scores), np.arange(len(scores), 0, -1)
    missed = np.cumprod(np.maximum(left - k, 0) / left)  # the chance to pick none of the best 1, 2, ... scores
    return float(ranked[-1] - np.sum(np.diff(ranked)[::-1] * missed[:-1]))


def repeated(samples: Sequence[Record]) -> Record | None:
    """pass@1 to pass@n and then maj@n, if every sample that didn't fail has n scores."""
    done = [sample for sample in samples if sample["error"] is None]
    if not done or not all(sample.get("repeats") and sample["score"] is not None for sample in done):
        return None
    # The estimator is linear in a question's sorted scores, so these can be averaged first.
    ranked = zip(*(sorted(each["score"] for each in sample["repeats"]) for sample in done), strict=True)
    means = [fmean(scores) for scores in ranked]
    passes = {f"pass@{k}": pass_at(k, means) for k in range(1, len(means) + 1)}
    return passes | {f"maj@{len(means)}": fmean(sample["repeats"][sample["majority"]]["score"] for sample in done)}


def main_figures(summary: Record) -> Record:
    """pass@n and maj@n, which are what a table has room for."""
    return dict(list((summary.get("repeats") or {}).items())[-2:])
