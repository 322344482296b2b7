import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, ttest_ind

from dt_cnt.studies.report import stats

SAMPLES = st.lists(st.integers(-500, 500), min_size=2, max_size=10, unique=True)


def test_the_interval_of_three_seeds_is_the_closed_forms():
    t = 0.95 * math.sqrt(2 / (1 - 0.95**2))  # with two degrees of freedom: 4.303
    half = t * 10 / math.sqrt(3)
    assert stats.mean([40, 50, 60]) == pytest.approx((50, 50 - half, 50 + half))
    assert stats.mean([7]) == (7, None, None)


@given(SAMPLES, SAMPLES)
def test_one_comparison_is_scipys_welch_test(a, b):
    [found], expected = stats.compare([(a, b)]), ttest_ind(a, b, equal_var=False)
    assert found.p == pytest.approx(expected.pvalue)
    assert found.difference[1:] == pytest.approx(tuple(expected.confidence_interval()))


def test_holms_correction_worked_by_hand():
    # In order: 4 x 0.005, 3 x 0.01, 2 x 0.03, and 1 x 0.04 raised to the one before.
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert stats.holm([0.6, 0.9]) == [1, 1]


def test_what_cannot_be_tested_gets_no_p_and_costs_the_others_nothing():
    pair = [1, 2, 3], [7, 8, 10]
    found = stats.compare([([1], [5, 6]), ([0.1] * 3, [0.2] * 3), pair])
    assert [one.p for one in found] == [None, None, stats.compare([pair])[0].p]


@pytest.mark.parametrize(("effect", "seeds"), [(0.2, 394), (0.5, 64), (0.8, 26), (10 / 27.3, 118)])
def test_seeds_needed_are_the_textbook_sample_sizes(effect, seeds):
    assert stats.seeds_needed(-3 * effect, [3, 3]) == seeds


def test_no_difference_needs_no_end_of_seeds_and_a_huge_one_two():
    assert [stats.seeds_needed(size, [1, 1]) for size in (0, 50, 1e9)] == [None, 2, 2]


def test_the_seeds_needed_bring_the_corrected_verdict_four_times_in_five():
    pair = [-3, 2, 7], [-1, 0, 1]  # a difference of 2, with deviations of 5 and 1
    untestable = [1], [2]
    seeds = stats.compare([pair] * 12 + [untestable] * 30)[0].seeds_needed
    draws = np.random.default_rng(0).normal([2, 0], [5, 1], size=(4000, seeds, 2))
    ps = ttest_ind(draws[..., 0], draws[..., 1], axis=1, equal_var=False).pvalue
    assert np.mean(12 * ps < 0.05) == pytest.approx(0.8, abs=0.03)


def test_a_difference_that_was_missed_needs_more_seeds_than_it_had():
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(gain, 1, 3), rng.normal(0, 0.2, 3)) for gain in np.linspace(1, 9, 30)]
    needed = [one.seeds_needed for one in stats.compare(pairs) if not one.detected]
    assert len(needed) > 10
    assert min(needed) > 3


@pytest.mark.parametrize("seeds", [3, pytest.param(10, marks=pytest.mark.long)])
@pytest.mark.parametrize("shape", ["normal", "lognormal"])
def test_equal_methods_are_called_different_in_about_one_study_in_twenty(seeds, shape, monkeypatch):
    monkeypatch.setattr(stats, "seeds_needed", lambda *_: None)  # slow, and no part of a verdict
    rng = np.random.default_rng(0)

    def claims(gain):
        games = getattr(rng, shape)(0, 0.5, size=(4, 3, seeds))
        pairs = [(cnt + gain, control) for cnt, *controls in games for control in controls]
        return any(one.detected for one in stats.compare(pairs))

    assert np.mean([claims(0) for _ in range(1000)]) <= 0.06
    assert np.mean([claims(3) for _ in range(50)]) > 0.9


def test_the_interquartile_mean_resamples_within_each_game():
    assert stats.interquartile_mean([[0, 10, 20, 1000], [-500, 30, 40, 50]]).value == 25
    assert stats.interquartile_mean([[0] * 4, [100] * 4]) == (50, 50, 50)
    games = [[1, 5, 9], [2, 20, 11]]
    draws = itertools.product(*(itertools.product(game, repeat=3) for game in games))
    exact = np.quantile([np.mean(sorted(a + b)[1:5]) for a, b in draws], [0.025, 0.975])
    assert stats.interquartile_mean(games)[1:] == pytest.approx(exact, abs=0.3)


def test_the_probability_of_improvement_is_mann_and_whitneys():
    games = [([1, 5, 9], [5, 6]), ([7, 8, 3, 3], [1, 2, 3])]
    expected = np.mean([mannwhitneyu(a, b).statistic / (len(a) * len(b)) for a, b in games])
    value, low, high = stats.probability_of_improvement(games)
    assert value == pytest.approx(expected)
    assert 0 < low < value < high <= 1
