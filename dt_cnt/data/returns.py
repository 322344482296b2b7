"""The returns that the data shows to be reachable in a rollout, whose length may differ."""

import numpy as np

from dt_cnt.data.store import Store


def reachable_returns(store: Store, steps: int | None) -> np.ndarray:
    """Estimate each episode's return over a rollout of `steps` steps. NaN means no estimate.

    A longer episode counts only its first `steps` rewards. One that the recording's shorter time
    limit truncated is extrapolated at its mean reward. Any other truncated episode is a fragment,
    whose return is kept only if no reward in the data is negative, since it is then a lower bound.
    """
    lengths, returns = store.lengths, store.returns.copy()
    longest = int(lengths.max())
    for episode in (lengths > (steps or longest)).nonzero()[0]:
        start = store.episode_starts[episode]
        returns[episode] = store.rewards[start : start + steps].sum(dtype=np.float64)
    short = ~store.terminated & (lengths < (steps or longest))
    limited = short & (lengths >= longest - 1)  # minus 1, since D4RL's converter drops a row
    if limited.sum() == 1 and not short.all():
        limited[:] = False
    if steps:
        returns[limited] *= steps / lengths[limited]
    if store.rewards.min() < 0:
        returns[short & ~limited] = np.nan
    return returns
