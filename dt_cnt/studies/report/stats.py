"""The statistics. Every sample here has one value for each training seed."""

import bisect
import math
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
    seeds_needed: int | None  # of each method; None if unknown, or over MAX_SEEDS

    @property
    def detected(self) -> bool:
        return self.p is not None and self.p < ALPHA


def deviation(sample: Sample) -> float | None:
    return float(np.std(sample, ddof=1)) if len(sample) > 1 else None


def mean(sample: Sample) -> Estimate:
    """Return the mean, with Student's interval."""
    centre, spread = float(np.mean(sample)), deviation(sample)
    if spread is None:
        return Estimate(centre)
    half = float(stats.t.isf(ALPHA / 2, len(sample) - 1)) * spread / math.sqrt(len(sample))
    return Estimate(centre, centre - half, centre + half)


def holm(ps: Sample) -> list[float]:
    order = np.argsort(ps)
    adjusted = np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.sort(ps) * np.arange(len(ps), 0, -1))
    return [float(p) for p in adjusted.clip(max=1)]


def _welch_error(spreads: Sample, seeds: Sequence[int]) -> tuple[float, float]:
    """Return the standard error of a difference of means, and its degrees of freedom."""
    a, b = (spread**2 / count for spread, count in zip(spreads, seeds, strict=True))
    return math.sqrt(a + b), (a + b) ** 2 / (a**2 / (seeds[0] - 1) + b**2 / (seeds[1] - 1))


def seeds_needed(gap: float, spreads: Sample, tests: int = 1) -> int | None:
    """Return how many seeds of each method let the verdict find this difference 4 times in 5.

    The level is Holm's strictest, as when none of the other tests finds anything.
    """

    def enough(seeds: int) -> bool:
        error, freedom = _welch_error(spreads, [seeds, seeds])
        critical = stats.t.isf(ALPHA / tests / 2, freedom)
        shift = min(abs(gap) / error, 20)  # the power is NaN far beyond 20
        return bool(stats.nct.sf(critical, freedom, shift) >= POWER)

    seeds = bisect.bisect_left(range(MAX_SEEDS + 1), True, lo=2, key=enough)
    return seeds if seeds <= MAX_SEEDS else None


def _testable(a: Sample, b: Sample) -> bool:
    return min(len(a), len(b)) > 1 and bool(np.ptp(a) or np.ptp(b))


def difference(a: Sample, b: Sample) -> Estimate:
    """Return the difference of the means, with Welch's interval."""
    gap = float(np.mean(a) - np.mean(b))
    if not _testable(a, b):
        return Estimate(gap)
    error, freedom = _welch_error(_spreads(a, b), [len(a), len(b)])
    half = error * float(stats.t.isf(ALPHA / 2, freedom))
    return Estimate(gap, gap - half, gap + half)


def _spreads(*samples: Sample) -> list[float]:
    return [float(np.std(sample, ddof=1)) for sample in samples]


def _welch(a: Sample, b: Sample, tests: int) -> Comparison:
    gap = difference(a, b)
    if not _testable(a, b):
        return Comparison(gap, None, None)
    error, freedom = _welch_error(_spreads(a, b), [len(a), len(b)])
    p = 2 * float(stats.t.sf(abs(gap.value) / error, freedom))
    return Comparison(gap, p, seeds_needed(gap.value, _spreads(a, b), tests))


def compare(pairs: Sequence[tuple[Sample, Sample]]) -> list[Comparison]:
    """Test each pair with Welch's t, and correct for the number of tests."""
    tests = sum(_testable(*pair) for pair in pairs)
    found = [_welch(*pair, tests) for pair in pairs]
    adjusted = iter(holm([one.p for one in found if one.p is not None]))
    return [one if one.p is None else one._replace(p=next(adjusted)) for one in found]


def _bootstrap(strata: Sequence[Sample], statistic: Callable[..., np.ndarray]) -> Estimate:
    """Resample the seeds within each stratum."""
    arrays = [np.asarray(stratum, float) for stratum in strata]
    low, high = stats.bootstrap(
        arrays, statistic, n_resamples=RESAMPLES, batch=500, method="percentile", rng=0
    ).confidence_interval
    return Estimate(float(statistic(*arrays, axis=-1)), float(low), float(high))


def interquartile_mean(games: Sequence[Sample]) -> Estimate:
    """Return the mean of the middle half of all scores. Each game must have as many."""

    def middle(*samples: np.ndarray, axis: int) -> np.ndarray:
        return np.asarray(stats.trim_mean(np.concatenate(samples, axis), 0.25, axis))

    return _bootstrap(games, middle)


def probability_of_improvement(games: Sequence[tuple[Sample, Sample]]) -> Estimate:
    """Return the chance that in a random game a run of the first beats one of the second."""

    def chance(*samples: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(samples[::2], samples[1::2], strict=True)
        signs = [np.sign(a[..., None] - b[..., None, :]).mean((-2, -1)) for a, b in pairs]
        return np.asarray((1 + np.mean(signs, axis=0)) / 2)

    return _bootstrap([sample for pair in games for sample in pair], chance)
