"""Which episodes a run trains on, and which it holds out for validation."""

import math

import numpy as np
import torch

from dt_cnt.data.returns import reachable_returns
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.runtime.seeds import generator
from dt_cnt.settings.rl import DataSettings

MIN_HELD_OUT_STEPS = 20  # a shorter tail of a single episode is not worth holding out


def split_episodes(
    store: Store, returns: np.ndarray | None, settings: DataSettings, seed: int = 0
) -> tuple[list[int], list[int]]:
    """Return the training and validation episodes. `holdout` never takes the best episode."""
    candidates = np.arange(len(store))
    if returns is not None:
        ranked_by = returns if settings.top_fraction < 1 else store.returns
        best_first = np.argsort(-ranked_by, kind="stable")
        steps = store.lengths[best_first].cumsum()
        candidates = best_first[: np.searchsorted(steps, settings.top_fraction * steps[-1]) + 1]
    elif settings.top_fraction < 1:
        raise UserError(f"--top-fraction needs rewards, and {store.path} has none.")
    total = len(candidates)
    if settings.episodes is None:
        count = min(math.ceil(settings.holdout * total), total - 1)
        order = torch.randperm(total - 1, generator=generator(settings.seed, "holdout"))
        held = candidates[1:][order[:count].numpy()]
    elif settings.episodes <= total:
        order = torch.randperm(total, generator=generator(seed, "episodes"))
        held = np.sort(candidates)[order[settings.episodes :].numpy()]
    else:
        raise UserError(f"--train-episodes is {settings.episodes:,}, but there are only {total:,}.")
    return np.setdiff1d(candidates, held).tolist(), sorted(held.tolist())


def split_store(
    store: Store, settings: DataSettings, seed: int, steps: int | None
) -> tuple[Store, list[int], list[int]]:
    """Like `split_episodes`, but a store of one episode is returned with its tail split off."""
    may_split = settings.stretch and len(store) == 1 and not settings.episodes
    if may_split and settings.holdout * store.steps >= MIN_HELD_OUT_STEPS:
        return store.split(round((1 - settings.holdout) * store.steps)), [0], [1]
    returns = reachable_returns(store, steps) if store.has_rewards else None
    return store, *split_episodes(store, returns, settings, seed)


def held_out_steps(store: Store, settings: DataSettings, seed: int = 0) -> np.ndarray:
    """Return a mask (N,) of the validation steps. A larger `holdout` gives a superset of them."""
    store, _, held = split_store(store, settings, seed, None)
    return np.isin(np.arange(len(store)), held).repeat(store.lengths)
