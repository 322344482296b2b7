"""Sampling whole episodes from a source, with an equal quota of steps from each shard."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from dt_cnt.data.episode import Episode, checked
from dt_cnt.data.source import Shard
from dt_cnt.data.spaces import Spaces

POOL_SHARES = 10  # a seed other than 0 draws from a shard's first steps: this many times its quota


def _draw(
    shard: Shard, used: set[int], wanted: int, pool: float, rng: np.random.Generator
) -> set[int]:
    """Choose unused entries at random from the shard's first `pool` steps, to total `wanted`."""
    lengths: dict[int, int] = {}
    with closing(shard.entries()) as entries:
        for index, entry in enumerate(entries):
            if index not in used:
                lengths[index] = entry.steps
                pool -= entry.steps
                if pool <= 0 and len(lengths) >= POOL_SHARES:
                    break
    chosen = set()
    for index in rng.permutation(list(lengths)).tolist():
        chosen.add(index)
        wanted -= lengths[index]
        if wanted <= 0:
            break
    return chosen


def _take(shard: Shard, used: set[int], wanted: int, chosen: set[int] | None) -> Iterator[Episode]:
    """Load the `chosen` entries. If that is None, load the first `wanted` unused steps instead."""
    if chosen == set():
        return
    with closing(shard.entries()) as entries:
        for index, entry in enumerate(entries):
            if index in used or (chosen is not None and index not in chosen):
                continue
            used.add(index)
            for episode in entry.load():
                wanted -= len(episode)
                yield episode
            if wanted <= 0 if chosen is None else chosen <= used:
                return


def sample(
    shards: list[Shard], game: str | Spaces, transitions: int, seed: int = 0, uniform: bool = False
) -> Iterator[Episode]:
    """Yield validated episodes until they total `transitions` steps, or until none is left.

    Quotas are cumulative, so the total overshoots by less than one episode. If some shards are
    too short to fill their quota, the others make up the difference in further rounds.
    """
    rng, taken = np.random.default_rng(seed), 0
    active: list[tuple[Shard, set[int]]] = [(shard, set()) for shard in shards]
    while active and taken < transitions:
        start, remaining = taken, []
        for position, (shard, used) in enumerate(active, 1):
            wanted = start - (start - transitions) * position // len(active) - taken
            used_before = len(used)
            if wanted > 0:
                chosen = None
                if seed or uniform or shard.random_access:
                    pool = np.inf if uniform or shard.random_access else POOL_SHARES * wanted
                    chosen = _draw(shard, used, wanted, pool, rng)
                for episode in _take(shard, used, wanted, chosen):
                    where = f"the episode from step {taken:,} of {shard.path}"
                    yield checked(episode, game, shard.path if isinstance(game, str) else where)
                    taken += len(episode)
            if wanted <= 0 or len(used) > used_before:
                remaining.append((shard, used))
        active = remaining
