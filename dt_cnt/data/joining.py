"""Several stores as one, so that new logs join old ones."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.spaces import Nest, Space, mapped
from dt_cnt.data.store import Store, open_store
from dt_cnt.data.writer import save_episodes
from dt_cnt.errors import UserError
from dt_cnt.files import CACHE, stamp


def _covering(one: Space, other: Space) -> Space:
    """Return a space with the choices of both. Raise ValueError if they differ in more."""
    if one.kind == other.kind == "dict" and one.parts.keys() == other.parts.keys():
        parts = {key: _covering(part, other.parts[key]) for key, part in one.parts.items()}
        return one.model_copy(update={"parts": parts})
    if one.names and other.names:
        names = tuple(sorted({*one.names, *other.names}))
        return Space(kind="discrete", n=len(names), names=names)
    if one.n and other.n and not (one.names or other.names):
        start, stop = min(one.start, other.start), max(x.start + x.n for x in (one, other))
        return Space(kind="discrete", n=stop - start, start=start)
    if one != other:
        raise ValueError(f"{one} and {other}")
    return one


def _portable(space: Space, steps: np.ndarray) -> Nest:
    if space.names:
        return np.array(space.names)[steps]
    return steps.astype(float) if space.kind == "vector" else steps


def _episodes(stores: Sequence[Store]) -> Iterator[Episode]:
    for store in stores:
        seen = store.spaces.observation.nest
        for episode in store:
            final = None if episode.final is None else mapped(_portable, seen, episode.final)
            frames, actions = (
                mapped(_portable, seen, episode.frames),
                _portable(store.spaces.action, episode.actions),
            )
            yield replace(episode, frames=frames, actions=actions, final=final)


def joined(stores: Sequence[Store]) -> Store:
    """Return a store under data/cache with the episodes of all."""
    first, names = stores[0], " and ".join(str(store.path) for store in stores)
    if len({(store.fingerprint, repr(store.spaces)) for store in stores}) < len(stores):
        raise UserError(f"Of {names}, two hold the same episodes. Name each once.")
    envs = [store.provenance.env for store in stores if store.provenance.env]
    if not all(env.same_task(envs[0]) for env in envs):
        raise UserError(f"{names} were recorded in different tasks.")
    if len({store.has_rewards for store in stores}) > 1:
        raise UserError(f"Of {names}, only some have rewards.")
    try:
        spaces = {
            role: reduce(_covering, (getattr(store.spaces, role) for store in stores))
            for role in ("observation", "action")
        }
    except ValueError as error:
        raise UserError(f"{names} do not have the same kind of step: {error}.") from None
    key = hashlib.sha256(stamp(store.path for store in stores).encode()).hexdigest()[:12]
    if (path := CACHE / f"joined-{key}.h5").exists():
        return open_store(path)
    about = GymProvenance(
        source=first.source if len({store.source for store in stores}) == 1 else "other",
        spaces=first.spaces.model_copy(update=spaces),
        env=envs[0] if envs else None,
        references=first.provenance.references,
        origin={"format": "joined", "from": [str(store.path) for store in stores]},
        has_rewards=first.has_rewards,
        shuffled=any(store.shuffled for store in stores),
    )
    return save_episodes(path, _episodes(stores), about, "Joining")
