"""Normalising rewards for a critic, so that their scale and offset do not affect learning."""

from typing import NamedTuple

import numpy as np

from dt_cnt.data.store import Store

MAX_OUTLIERS = 5  # at each end. More than this are evidence of a real rare event, and are kept
OUTLIER_RANGES = 10  # an outlier lies beyond the other rewards by this many times their range
# The presets were tuned on rewards whose largest magnitude is in this range. Others are rescaled.
TUNED_SIZES, RESCALED_SIZE = (1.0, 20.0), 1.0


class RewardTransform(NamedTuple):
    """Clip to [low, high], subtract the offset, and multiply by the scale."""

    low: float = -np.inf
    high: float = np.inf
    offset: float = 0.0
    scale: float = 1.0

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        clipped = rewards.astype(np.float64).clip(self.low, self.high)
        return np.asarray((clipped - self.offset) * self.scale, np.float32)


def _without_outliers(rewards: np.ndarray) -> np.ndarray:
    """Drop a few rewards that are far from all the others, unless the others are all equal."""
    ordered, count = np.sort(rewards), min(MAX_OUTLIERS, len(rewards) // 100)
    low, high = ordered[count], ordered[-1 - count]
    margin = OUTLIER_RANGES * (high - low) or np.inf
    return rewards[(low - margin <= rewards) & (rewards <= high + margin)]


def has_fixed_horizon(store: Store) -> bool:
    """Return whether no episode terminates early, so that a policy cannot affect its length."""
    longest = store.lengths == store.lengths.max()
    return bool(not store.terminated.any() or (store.terminated == longest).all())


def fit_reward_transform(store: Store) -> RewardTransform:
    """Return the transform that brings the rewards to the scale that the presets were tuned on.

    An offset is removed only if the horizon is fixed. Otherwise a constant reward pays the agent
    for surviving, so it is part of the task.
    """
    rewards = store.rewards.astype(np.float64)
    inliers = _without_outliers(rewards)
    low, high, offset = inliers.min(), inliers.max(), 0.0
    distance = max(low, -high)  # from zero to the rewards' range
    if has_fixed_horizon(store) and distance > (high - low) / 10 > 0:
        offset = min(low, high, key=lambda end: abs(end - inliers.mean()))
    size = max(abs(low - offset), abs(high - offset))
    scale = 1.0 if not size or TUNED_SIZES[0] <= size <= TUNED_SIZES[1] else RESCALED_SIZE / size
    if len(inliers) == len(rewards):
        return RewardTransform(offset=offset, scale=scale)
    # A high outlier is clipped to the best inlier. A low one stays clearly worse than any inlier.
    return RewardTransform(low - (high - low), high, offset, scale)
