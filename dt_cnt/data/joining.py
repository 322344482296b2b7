"""Several stores as one, so that new logs join old ones. Columns are matched by their names."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np

from dt_cnt.data.episode import Episode
from dt_cnt.data.formats.roles import plain
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.spaces import Space, leaves, mapped
from dt_cnt.data.store import Fingerprint, Store, open_store
from dt_cnt.data.writer import save_episodes
from dt_cnt.errors import UserError
from dt_cnt.files import CACHE, stamp
from dt_cnt.upgrade import FORMAT_VERSION

ACTION = "action"  # stands beside the paths of the observation's parts
GENERIC = {"obs", "state", "states", "act", "acts", "action", "actions"}  # say nothing of a content


def _covering(one: Space, other: Space, key: str = "") -> Space:
    """Return a space with the choices of both. Raise ValueError if they differ in more."""
    if one.kind == other.kind == "dict" and one.parts.keys() == other.parts.keys():
        parts = {key: _covering(part, other.parts[key], key) for key, part in one.parts.items()}
        return one.model_copy(update={"parts": parts})
    gaps = {"gaps": one.gaps or other.gaps}
    if one.model_copy(update=gaps) == other.model_copy(update=gaps):
        return one.model_copy(update=gaps)
    if one.names and other.names:
        names = tuple(sorted({*one.names, *other.names}))
        if alike := Space.spelt_alike(names):
            raise ValueError(f"{alike[1]!r} looks like {alike[0]!r}, so spell them alike, or apart")
        return Space(kind="discrete", n=len(names), names=names, gaps="" in names)
    if one.n and other.n and not (one.names or other.names or one.factors or other.factors):
        both = np.concatenate([space.choices() for space in (one, other)])
        return Space.of_choices(both, "the choices").model_copy(update=gaps)
    raise ValueError(f"{key or 'it'} is {one} in one, and {other} in another")


def _sources(store: Store) -> dict[str, tuple[str, ...]]:
    use = store.provenance.columns
    return use.parts | {ACTION: use.roles["action"]} if use else {}


def _orders(store: Store, first: Store) -> dict[str, list[int]]:
    """Return how to rearrange each vector whose columns stand in another order than the first's."""
    spaces, found = dict(leaves(store.spaces.observation.nest)) | {ACTION: store.spaces.action}, {}
    for path, names in _sources(store).items():
        wanted = _sources(first).get(path, names)
        whole = len(names) == len(wanted) == 1  # then a Dict's key has matched them already
        if names == wanted or (
            whole and (path.startswith("/") or {*map(plain, names + wanted)} <= GENERIC)
        ):
            continue
        width = spaces[path].choices().shape[-1] if spaces[path].n else spaces[path].size
        if set(names) != set(wanted) or width != len(names):
            raise ValueError(f"one has {', '.join(wanted)} where another has {', '.join(names)}")
        found[path] = [names.index(name) for name in wanted]
    return found


def _rearranged(space: Space, order: list[int] | None) -> Space:
    return (
        Space.of_choices(space.choices()[:, order], "the choices") if order and space.n else space
    )


def _episodes(store: Store, orders: dict[str, list[int]]) -> Iterator[Episode]:
    def portable(path: str, space: Space, steps: np.ndarray) -> Any:
        """Each store numbers its own words and combinations, so those are spelt out."""
        if space.names or space.combinations:
            steps = space.choices()[steps]
        steps = steps.astype(float) if space.kind == "vector" else steps
        return np.take(steps, orders[path], -1) if path in orders else steps

    seen = store.spaces.observation.paths(), store.spaces.observation.nest
    for episode in store:
        yield replace(
            episode,
            frames=mapped(portable, *seen, episode.frames),
            actions=portable(ACTION, store.spaces.action, episode.actions),
            final=None if episode.final is None else mapped(portable, *seen, episode.final),
        )


def _in_float32(episode: Episode) -> Episode:
    def rounded(steps: np.ndarray) -> np.ndarray:
        return steps.astype(np.float32) if steps.dtype.kind == "f" else steps

    return replace(
        episode, frames=mapped(rounded, episode.frames), actions=rounded(episode.actions)
    )


def _overlap(stores: Sequence[Store], episodes: Sequence[Iterator[Episode]]) -> Iterator[str]:
    """Count the episodes that two stores share. One that recurs within a store is just common."""
    once = []
    for own in episodes:
        counts = Counter(Fingerprint.of(_in_float32(episode)) for episode in own)
        once.append({digest for digest, count in counts.items() if count == 1})
    for (one, ours), (other, theirs) in combinations(zip(stores, once, strict=True), 2):
        shared = len(ours & theirs)
        if 2 * shared > min(len(one), len(other)) or (
            one.fingerprint == other.fingerprint and one.spaces == other.spaces
        ):
            raise UserError(
                f"{_name(one)} and {_name(other)} hold mostly the same episodes, which would count "
                "twice. Name only one, or remove what they share."
            )
        if shared:
            yield f"{shared:,} episodes are in two of the sources, and count twice."


def _name(store: Store) -> str:
    return str(store.provenance.origin.get("from", store.path))


def joined(stores: Sequence[Store]) -> Store:
    """Return a store under data/cache with the episodes of all."""
    key = hashlib.sha256(f"{FORMAT_VERSION} {stamp(x.path for x in stores)}".encode()).hexdigest()
    if (path := CACHE / f"joined-{key[:12]}.h5").exists():
        return open_store(path)
    first, names = stores[0], " and ".join(map(_name, stores))
    named = next((store for store in stores if store.provenance.columns), first)
    envs = [store.provenance.env for store in stores if store.provenance.env]
    if not all(env.same_task(envs[0]) for env in envs):
        raise UserError(f"{names} were recorded in different tasks.")
    if len({store.has_rewards for store in stores}) > 1:
        raise UserError(f"Of {names}, only some have rewards.")
    try:
        observation = reduce(_covering, (store.spaces.observation for store in stores))
        orders = [_orders(store, named) for store in stores]
        pairs = list(zip(stores, orders, strict=True))
        action = reduce(_covering, (_rearranged(x.spaces.action, o.get(ACTION)) for x, o in pairs))
    except ValueError as error:
        raise UserError(f"{names} do not have the same kind of step: {error}.") from None
    notes = [*(note for store in stores for note in store.provenance.notes)]
    notes += _overlap(stores, [_episodes(*pair) for pair in pairs])
    episodes = (episode for pair in pairs for episode in _episodes(*pair))
    if any(store.propensities is None for store in stores):
        episodes = (replace(episode, propensities=None) for episode in episodes)
    if use := named.provenance.columns:
        rest = (x for s in stores if s.provenance.columns for x in s.provenance.columns.left_out)
        use = use.model_copy(update={"left_out": tuple(dict.fromkeys(rest))})
    about = GymProvenance(
        source=first.source if len({store.source for store in stores}) == 1 else "other",
        spaces=first.spaces.model_copy(update={"observation": observation, "action": action}),
        env=envs[0] if envs else None,
        references=first.provenance.references,
        origin={"format": "joined", "from": [str(store.path) for store in stores]},
        has_rewards=first.has_rewards,
        shuffled=any(store.shuffled for store in stores),
        columns=use,
        notes=tuple(dict.fromkeys(notes)),
    )
    return save_episodes(path, episodes, about, "Joining")
