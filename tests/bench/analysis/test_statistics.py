import itertools
import math

import pytest
from scipy import stats

from diffulex.bench.analysis.statistics import aup, mcnemar, paired_interval, wilson_interval


@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 1), (0, 20), (7, 20), (200, 200), (1029, 1319)])
def test_the_interval_is_scipys(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval([1] * right + [0] * (count - right)) == pytest.approx(tuple(expected), abs=1e-9)


@pytest.mark.parametrize(("gained", "lost"), [(1, 0), (10, 0), (4, 4), (3, 12), (700, 640)])
def test_mcnemar_is_scipys_exact_test(gained, lost):
    assert mcnemar(gained, lost) == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)


def test_no_flips_are_no_evidence():
    low, high = paired_interval([0] * 100)
    assert mcnemar(0, 0) == 1 and -0.03 < low < 0 < high < 0.03


@pytest.mark.parametrize(("gain", "loss"), [(0.02, 0.02), (0.1, 0.01), (0.05, 0.2), (0.3, 0.3)])
def test_the_paired_interval_covers_the_true_difference(gain, loss, count=40):
    covered = 0.0
    for gained, lost in itertools.product(range(count + 1), repeat=2):
        if (same := count - gained - lost) >= 0:
            low, high = paired_interval([1] * gained + [-1] * lost + [0] * same)
            ways = math.comb(count, gained) * math.comb(count - gained, lost)
            covered += ways * gain**gained * loss**lost * (1 - gain - loss) ** same * (low <= gain - loss <= high)
    assert 0.94 <= covered < 1


@pytest.mark.parametrize(
    ("points", "best", "expected"),
    [
        ([(1, 74.02), (9.11, 73.09)], 74.98, 637.655),
        ([(1, 80), (2, 79), (4, 76)], 80, 299.552),
        ([(1, 72.55)], 72.55, 72.55),
        ([(4, 76), (9, 74.9), (1, 80), (3, 60), (2, 79)], 80, 299.552),
        ([(1, 0), (2, 0)], 0, 0),
    ],
)
def test_aup_gives_the_leaderboards_values(points, best, expected):
    assert aup(points, best) == pytest.approx(expected, abs=1e-3)
