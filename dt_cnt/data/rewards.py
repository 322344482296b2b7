"""From the data's rewards to those that a critic learns from, whatever their unit or zero."""

from typing import NamedTuple

import numpy as np

from dt_cnt.data.store import Store

MAX_OUTLIERS = 5  # at each end. More of them are evidence of a rare event, and are left alone.
OUTLIER_RANGES = 10  # how far an outlier lies beyond the other rewards, in their range
# Rewards whose largest size lies between these are those that the presets were tuned on.
USUAL_SIZES, RESCALED_SIZE = (1.0, 20.0), 1.0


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
    """Leave out a few rewards far from all others, unless those others are all the same."""
    ordered, count = np.sort(rewards), min(MAX_OUTLIERS, len(rewards) // 100)
    low, high = ordered[count], ordered[-1 - count]
    reach = OUTLIER_RANGES * (high - low) or np.inf
    return rewards[(low - reach <= rewards) & (rewards <= high + reach)]


def has_fixed_horizon(store: Store) -> bool:
    """Say whether the data shows no way to end an episode sooner or later than another."""
    longest = store.lengths == store.lengths.max()
    return bool(not store.terminated.any() or (store.terminated == longest).all())


def normalising(store: Store) -> RewardTransform:
    """Return the transform that brings the rewards to a usual size. Usual ones stay as they are.

    An offset is removed only with a fixed horizon. Elsewhere it is a reward for lasting longer,
    and so a part of the task.
    """
    rewards = store.rewards.astype(np.float64)
    usual = _without_outliers(rewards)
    low, high, offset = usual.min(), usual.max(), 0.0
    distance = max(low, -high)  # from zero to the rewards' range
    if has_fixed_horizon(store) and distance > (high - low) / 10 > 0:
        offset = min(low, high, key=lambda end: abs(end - usual.mean()))
    size = max(abs(low - offset), abs(high - offset))
    scale = 1.0 if not size or USUAL_SIZES[0] <= size <= USUAL_SIZES[1] else RESCALED_SIZE / size
    if len(usual) == len(rewards):
        return RewardTransform(offset=offset, scale=scale)
    # A windfall counts as the best usual reward. A disaster stays clearly worse than any other.
    return RewardTransform(low - (high - low), high, offset, scale)
