"""Which episodes a run trains on, and which it holds out for validation."""

import math

import numpy as np
import torch

from dt_cnt.data.returns import returns_in_play
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.runtime.seeds import generator
from dt_cnt.settings.rl import DataSettings

MIN_STRETCH = 20  # steps that are worth holding out


def split_episodes(
    store: Store, returns: np.ndarray | None, s: DataSettings, seed: int = 0
) -> tuple[list[int], list[int]]:
    """Return the episodes to train on and those held out. `holdout` never takes the best."""
    kept = np.arange(len(store))
    if returns is not None:
        best_first = np.argsort(-(returns if s.top_fraction < 1 else store.returns), kind="stable")
        steps = store.lengths[best_first].cumsum()
        kept = best_first[: np.searchsorted(steps, s.top_fraction * steps[-1]) + 1]
    elif s.top_fraction < 1:
        raise UserError(f"--top-fraction needs rewards, and {store.path} has none.")
    if s.episodes is None:
        count = min(math.ceil(s.holdout * len(kept)), len(kept) - 1)
        order = torch.randperm(len(kept) - 1, generator=generator(s.seed, "holdout"))
        held = kept[1:][order[:count].numpy()]
    elif s.episodes <= len(kept):
        order = torch.randperm(len(kept), generator=generator(seed, "episodes"))
        held = np.sort(kept)[order[s.episodes :].numpy()]
    else:
        raise UserError(f"--train-episodes is {s.episodes:,}, but there are only {len(kept):,}.")
    return np.setdiff1d(kept, held).tolist(), sorted(held.tolist())


def split_store(
    store: Store, s: DataSettings, seed: int, steps: int | None
) -> tuple[Store, list[int], list[int]]:
    """Like `split_episodes`, but a single episode is cut in two, in the store that is returned."""
    if s.stretch and len(store) == 1 and not s.episodes and s.holdout * store.steps >= MIN_STRETCH:
        return store.split(round((1 - s.holdout) * store.steps)), [0], [1]
    returns = returns_in_play(store, steps) if store.has_rewards else None
    return store, *split_episodes(store, returns, s, seed)


def held_out_steps(store: Store, s: DataSettings, seed: int = 0) -> np.ndarray:
    """Mark those that such a run holds out. A larger `holdout` takes the same ones, and more."""
    store, _, held = split_store(store, s, seed, None)
    return np.isin(np.arange(len(store)), held).repeat(store.lengths)
