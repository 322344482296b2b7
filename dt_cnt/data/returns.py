"""What an episode's return says about an episode of play, which may have another length."""

import numpy as np

from dt_cnt.data.store import Store


def returns_in_play(store: Store, steps: int | None) -> np.ndarray:
    """Return what each episode shows to be reachable in `steps` steps, or NaN if it shows nothing.

    A longer episode counts for its first steps. Those that the recording's own
    shorter limit cut count as if they had gone on at their rate. Any other that was cut is a
    fragment: it counts only where no reward is negative, so that going on could lose nothing.
    """
    lengths, returns = store.lengths, store.returns.copy()
    longest = int(lengths.max())
    for episode in (lengths > (steps or longest)).nonzero()[0]:
        start = store.episode_starts[episode]
        returns[episode] = store.rewards[start : start + steps].sum(dtype=np.float64)
    short = ~store.terminated & (lengths < (steps or longest))
    limited = short & (lengths >= longest - 1)  # D4RL's converter drops a row
    if limited.sum() == 1 and not short.all():
        limited[:] = False
    if steps:
        returns[limited] *= steps / lengths[limited]
    if store.rewards.min() < 0:
        returns[short & ~limited] = np.nan
    return returns
