import numpy as np
import pytest
from scipy import integrate, interpolate, stats

from diffulex.bench.analysis.statistics import aup, paired_test, wilson_interval


@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 1), (0, 20), (7, 20), (200, 200), (1029, 1319)])
def test_the_interval_is_scipys(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval([1] * right + [0] * (count - right)) == pytest.approx(tuple(expected), abs=1e-9)


@pytest.mark.parametrize(
    ("gained", "lost", "same"),
    [(1, 0, 0), (10, 0, 0), (4, 4, 0), (3, 12, 5), (8, 2, 190), (700, 640, 12000), (300, 2, 9)],
)
def test_with_scores_of_0_and_1_the_test_is_mcnemars(gained, lost, same):
    found = paired_test([1] * gained + [-1] * lost + [0] * same)
    assert found["mcnemar_p"] == pytest.approx(stats.binomtest(gained, gained + lost).pvalue, rel=1e-9, abs=0)
    low, high = found["interval"]
    assert (found["mcnemar_p"] < 0.05) == (not low <= 0 <= high)


def test_no_flips_are_no_evidence():
    found, unseen = paired_test([0] * 100), stats.binomtest(0, 100).proportion_ci().high
    assert found["mcnemar_p"] == 1 and found["interval"] == pytest.approx([-unseen, unseen])


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_fractional_differences_get_the_quantiles_of_their_randomly_weighted_mean(count):
    """The density of such a mean is the B-spline whose knots are the values."""
    values = np.random.default_rng(count).integers(-1, 4, count) / 3

    def below(knots, mean):
        spline = interpolate.BSpline.basis_element(np.sort(knots), extrapolate=False)
        return integrate.quad(spline, -1, mean, points=knots)[0] * count / np.ptp(knots)

    low, high = paired_test(values)["interval"]
    assert below([-1, *values], low) == pytest.approx(0.025) == below([-1, *-values], -high)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 5])
@pytest.mark.parametrize(("questions", "power"), [(20, 1), (200, 0.8)])
def test_the_interval_covers_the_true_difference_and_agrees_with_its_p_value(questions, power, seeds):
    """A question has a chance to be solved, which the other method raises to a power."""
    rng, truth, rounds, covered, widths = np.random.default_rng(0), 1 / (1 + power) - 1 / 2, 100, 0, []
    chances = rng.random((rounds, questions))
    for differences in (trials := (rng.binomial(seeds, chances**power) - rng.binomial(seeds, chances)) / seeds):
        found = paired_test(differences)
        low, high = found["interval"]
        assert (found["mcnemar_p"] < 0.05) == (not low <= 0 <= high)
        covered += low <= truth <= high
        widths.append(high - low)
    assert covered / rounds >= 0.94
    assert np.mean(widths) < 2 * 1.96 * trials.std() / questions**0.5 + 5 / questions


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
