"""Confidence intervals and significance tests. A sample has one score for each training seed."""

import bisect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

ALPHA, POWER = 0.05, 0.8
RESAMPLES = 5000
MAX_SEEDS = 10_000
Sample = Sequence[float]


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # the 95% interval
    high: float | None = None


class Comparison(NamedTuple):
    difference: Estimate
    p: float | None  # after Holm's correction; None where no test is possible
    seeds_needed: int | None  # for each arm; None if unknown, or over MAX_SEEDS

    @property
    def detected(self) -> bool:
        return self.p is not None and self.p < ALPHA


def std(sample: Sample) -> float | None:
    return float(np.std(sample, ddof=1)) if len(sample) > 1 else None


def mean(sample: Sample) -> Estimate:
    """Return the mean, with its 95% Student's t interval."""
    centre, deviation = float(np.mean(sample)), std(sample)
    if deviation is None:
        return Estimate(centre)
    half = float(stats.t.isf(ALPHA / 2, len(sample) - 1)) * deviation / math.sqrt(len(sample))
    return Estimate(centre, centre - half, centre + half)


def holm(ps: Sample) -> list[float]:
    """Adjust p values for multiple comparisons by Holm's step-down method."""
    order = np.argsort(ps)
    adjusted = np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.sort(ps) * np.arange(len(ps), 0, -1))
    return [float(p) for p in adjusted.clip(max=1)]


def seeds_needed(gap: float, stds: Sample, tests: int = 1) -> int | None:
    """Return the seeds per arm that give 80% power for this gap, at the level ALPHA / tests."""

    def enough(seeds: int) -> bool:
        a, b = (deviation**2 / seeds for deviation in stds)
        error, freedom = math.sqrt(a + b), (seeds - 1) * (a + b) ** 2 / (a**2 + b**2)  # Welch's
        critical = stats.t.isf(ALPHA / tests / 2, freedom)
        shift = min(abs(gap) / error, 20)  # the power is NaN far beyond 20
        return bool(stats.nct.sf(critical, freedom, shift) >= POWER)

    seeds = bisect.bisect_left(range(MAX_SEEDS + 1), True, lo=2, key=enough)
    return seeds if seeds <= MAX_SEEDS else None


def welch(a: Sample, b: Sample) -> tuple[Estimate, float | None]:
    """Return mean(a) - mean(b) with Welch's 95% interval, and the two-sided p value."""
    gap = float(np.mean(a) - np.mean(b))
    if min(len(a), len(b)) < 2 or not (np.ptp(a) or np.ptp(b)):
        return Estimate(gap), None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # if one is constant
        test = stats.ttest_ind(a, b, equal_var=False)
    return Estimate(gap, *map(float, test.confidence_interval(1 - ALPHA))), float(test.pvalue)


def compare(pairs: Sequence[tuple[Sample, Sample]]) -> list[Comparison]:
    """Test each pair with Welch's t, and correct for the number of tests."""
    tests = [welch(*pair) for pair in pairs]
    ps = [p for _, p in tests if p is not None]
    adjusted, compared = iter(holm(ps)), []
    for (gap, p), pair in zip(tests, pairs, strict=True):
        if p is None:
            compared.append(Comparison(gap, None, None))
        else:
            needed = seeds_needed(gap.value, [float(np.std(x, ddof=1)) for x in pair], len(ps))
            compared.append(Comparison(gap, next(adjusted), needed))
    return compared


def _bootstrap(strata: Sequence[Sample], statistic: Callable[..., np.ndarray]) -> Estimate:
    """Return the statistic with its stratified bootstrap interval, resampling each game's seeds."""
    arrays = [np.asarray(stratum, float) for stratum in strata]
    low, high = stats.bootstrap(
        arrays, statistic, n_resamples=RESAMPLES, batch=500, method="percentile", rng=0
    ).confidence_interval
    return Estimate(float(statistic(*arrays, axis=-1)), float(low), float(high))


def interquartile_mean(games: Sequence[Sample]) -> Estimate:
    """Return the mean of the middle half of all scores. All games need the same number of seeds."""

    def middle(*samples: np.ndarray, axis: int) -> np.ndarray:
        return np.asarray(stats.trim_mean(np.concatenate(samples, axis), 0.25, axis))

    return _bootstrap(games, middle)


def probability_of_improvement(games: Sequence[tuple[Sample, Sample]]) -> Estimate:
    """Return the probability that a run of the first arm beats one of the second, over games."""

    def chance(*samples: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(samples[::2], samples[1::2], strict=True)
        signs = [np.sign(a[..., None] - b[..., None, :]).mean((-2, -1)) for a, b in pairs]
        return np.asarray((1 + np.mean(signs, axis=0)) / 2)

    return _bootstrap([sample for pair in games for sample in pair], chance)
