"""Joining several stores into one, as for `--data A B`. Columns are matched by their names."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations, permutations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dt_cnt.data.discover import FORMATS_WITH_COLUMNS, locate, opener
from dt_cnt.data.episode import Episode
from dt_cnt.data.formats.roles import normalised
from dt_cnt.data.formats.rows import Rows
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.source import ReadOptions, parse_columns
from dt_cnt.data.spaces import Space, leaves, mapped
from dt_cnt.data.store import Store, hash_episode, open_store
from dt_cnt.data.writer import save_episodes
from dt_cnt.errors import UserError
from dt_cnt.files import CACHE, stamp
from dt_cnt.upgrade import FORMAT_VERSION

ACTION = "action"  # the action's key, in dicts whose other keys are paths into the observation
GENERIC = {"obs", "state", "states", "act", "acts", "action", "actions"}  # these match each other


def _union(one: Space, other: Space, key: str = "") -> Space:
    """Return a space with the choices of both. Raise ValueError if they differ in anything else."""
    if one.kind == other.kind == "dict" and one.parts.keys() == other.parts.keys():
        parts = {key: _union(part, other.parts[key], key) for key, part in one.parts.items()}
        return one.model_copy(update={"parts": parts})
    gaps = {"gaps": one.gaps or other.gaps}
    if one.model_copy(update=gaps) == other.model_copy(update=gaps):
        return one.model_copy(update=gaps)
    if one.names and other.names:
        names = tuple(sorted({*one.names, *other.names}))
        if alike := Space.find_near_duplicate(names):
            raise ValueError(f"{alike[1]!r} looks like {alike[0]!r}, so spell them alike, or apart")
        return Space(kind="discrete", n=len(names), names=names, gaps="" in names)
    if one.n and other.n and not (one.names or other.names or one.factors or other.factors):
        both = np.concatenate([space.choices() for space in (one, other)])
        return Space.of_choices(both, "the choices").model_copy(update=gaps)
    raise ValueError(f"{key or 'it'} is {one} in one, and {other} in another")


def _columns_by_path(store: Store) -> dict[str, tuple[str, ...]]:
    use = store.provenance.columns
    return use.parts | {ACTION: use.roles["action"]} if use else {}


def _column_orders(store: Store, first: Store) -> dict[str, list[int]]:
    """Return a permutation for each vector whose columns are in another order than in `first`."""
    spaces, orders = dict(leaves(store.spaces.observation.nest)) | {ACTION: store.spaces.action}, {}
    for path, names in _columns_by_path(store).items():
        wanted = _columns_by_path(first).get(path, names)
        single = len(names) == len(wanted) == 1
        matched = path.startswith("/") or {*map(normalised, names + wanted)} <= GENERIC
        if names == wanted or (single and matched):  # a Dict's entries are matched by their keys
            continue
        width = spaces[path].choices().shape[-1] if spaces[path].n else spaces[path].size
        if set(names) != set(wanted) or width != len(names):
            raise ValueError(f"one has {', '.join(wanted)} where another has {', '.join(names)}")
        orders[path] = [names.index(name) for name in wanted]
    return orders


def _rearranged(space: Space, order: list[int] | None) -> Space:
    if order and space.n:
        return Space.of_choices(space.choices()[:, order], "the choices")
    return space


def _episodes(store: Store, orders: dict[str, list[int]]) -> Iterator[Episode]:
    def decoded(path: str, space: Space, steps: np.ndarray) -> Any:
        """Replace a store's own numbering of words and combinations by the values themselves."""
        if space.names or space.combinations:
            steps = space.choices()[steps]
        steps = steps.astype(float) if space.kind == "vector" else steps
        return np.take(steps, orders[path], -1) if path in orders else steps

    seen = store.spaces.observation.paths(), store.spaces.observation.nest
    for episode in store:
        yield replace(
            episode,
            frames=mapped(decoded, *seen, episode.frames),
            actions=decoded(ACTION, store.spaces.action, episode.actions),
            final=None if episode.final is None else mapped(decoded, *seen, episode.final),
        )


def _float32_hash(episode: Episode) -> str:
    """Hash an episode so that its float32 and float64 copies are equal."""

    def rounded(steps: np.ndarray) -> np.ndarray:
        return steps.astype(np.float32) if steps.dtype.kind == "f" else steps

    frames, actions = mapped(rounded, episode.frames), rounded(episode.actions)
    digest = hashlib.sha256()
    hash_episode(digest, replace(episode, frames=frames, actions=actions))
    return digest.hexdigest()


def _occurring_once(hashes: Iterable[str]) -> set[str]:
    return {digest for digest, count in Counter(hashes).items() if count == 1}


def copied_episodes(store: Store, earlier: Store) -> np.ndarray:
    """Mark the episodes of `store` that are copies of those in `earlier`.

    Short episodes of a discrete task can be equal by chance. So an episode counts as a copy only if
    it occurs once in each store, or lies in the part with which both stores begin.
    """
    new, old = (list(map(_float32_hash, _episodes(one, {}))) for one in (store, earlier))
    shared = _occurring_once(new) & _occurring_once(old)
    copied = np.array([digest in shared for digest in new])
    same_so_far = np.logical_and.accumulate([a == b for a, b in zip(new, old, strict=False)])
    copied[: len(same_so_far)] |= same_so_far
    return copied


def check_overlap(stores: Sequence[Store], episodes: Sequence[Iterator[Episode]]) -> Iterator[str]:
    """Report episodes that are in two stores. Ignore any that also recurs within one store."""
    once = [_occurring_once(map(_float32_hash, of_store)) for of_store in episodes]
    for (one, ours), (other, theirs) in combinations(zip(stores, once, strict=True), 2):
        shared = len(ours & theirs)
        identical = one.fingerprint == other.fingerprint and one.spaces == other.spaces
        if identical or 2 * shared > min(len(one), len(other)):
            raise UserError(
                f"{store_name(one)} and {store_name(other)} hold mostly the same episodes, which "
                "would count twice. Name only one, or remove what they share."
            )
        if shared:
            yield f"{shared:,} episodes are in two of the sources, and count twice."


class _Span(NamedTuple):
    start: list[float]  # the time columns in the episode's first row. Empty if there are none
    stop: list[float]  # and in its last row
    ended: bool  # by an end marker, or by a last row without an action


def _spans(store: Store) -> dict[str, _Span]:
    """Return the span of each named episode. A store keeps no names, so its source is reread."""
    origin, use = store.provenance.origin, store.provenance.columns
    cached = store.path.parent == CACHE and origin.get("format") in FORMATS_WITH_COLUMNS
    if not (cached and "episode" in use.roles and Path(origin["from"]).exists()):
        return {}
    request = ReadOptions(task="gym", columns=parse_columns(origin.get("columns", {})))
    with opener(locate(origin["from"], request), request)() as recording:
        if any(name not in recording.columns for names in use.roles.values() for name in names):
            return {}  # the file has changed since this store was made from it
        rows = Rows(recording, defaultdict(tuple, use.roles), dict(request.columns))
        lasts, firsts = np.flatnonzero(rows.last), np.flatnonzero(np.roll(rows.last, 1))
        ids = [rows[name].ravel()[lasts] for name in use.roles["episode"]]
        times = [rows[name].ravel() for name in use.roles.get("time", ())]
    times = [time.astype("M8[ns]") if time.dtype.kind == "M" else time for time in times]
    table = np.array([time.astype(float) for time in times]).reshape(-1, rows.count).T
    names = (", ".join(str(x).removesuffix(".0") for x in row) for row in zip(*ids, strict=True))
    ended = (rows.ended | rows.final)[lasts]
    spans = map(_Span, table[firsts].tolist(), table[lasts].tolist(), ended)
    return dict(zip(names, spans, strict=True))


def _refuse_split_episodes(stores: Sequence[Store]) -> None:
    """Refuse sources in which an episode has not ended in one, and goes on later in another."""
    for (first, old), (second, new) in permutations([(x, _spans(x)) for x in stores], 2):
        shared = [name for name in old if name in new]
        timed = all(old[name].stop and new[name].start for name in shared)
        unended = [name for name in shared if not old[name].ended]
        split = [name for name in unended if not timed or new[name].start > old[name].stop]
        # Files that each count from 0 or 1 are separate logs, unless the times all say otherwise.
        renumbered = all(next(iter(spans), "") in ("0", "1") for spans in (old, new))
        if split and not (renumbered and (not timed or split != shared)):
            one, other = store_name(first), store_name(second)
            raise UserError(
                f"Episode {split[0]} has not ended in {one}, and seems to continue in {other}. If "
                "it is one episode, put its rows in one file. If they are two, give them different "
                "names, or add a column `truncated` that is true in the last row of each episode."
            )


def store_name(store: Store) -> str:
    return str(store.provenance.origin.get("from", store.path))


def joined_path(stores: Sequence[Store]) -> Path:
    key = hashlib.sha256(f"{FORMAT_VERSION} {stamp(x.path for x in stores)}".encode()).hexdigest()
    return CACHE / f"joined-{key[:12]}.h5"


def joined(stores: Sequence[Store]) -> Store:
    """Return a store under data/cache that holds the episodes of all the given stores."""
    if (path := joined_path(stores)).exists():
        return open_store(path)
    first, names = stores[0], " and ".join(map(store_name, stores))
    named = next((store for store in stores if store.provenance.columns), first)
    envs = [store.provenance.env for store in stores if store.provenance.env]
    if not all(env.same_task(envs[0]) for env in envs):
        raise UserError(f"{names} were recorded in different tasks.")
    if len({store.has_rewards for store in stores}) > 1:
        raise UserError(f"Of {names}, only some have rewards.")
    try:
        observation = reduce(_union, (store.spaces.observation for store in stores))
        orders = [_column_orders(store, named) for store in stores]
        pairs = list(zip(stores, orders, strict=True))
        action = reduce(_union, (_rearranged(x.spaces.action, o.get(ACTION)) for x, o in pairs))
    except ValueError as error:
        raise UserError(f"{names} do not have the same kind of step: {error}.") from None
    notes = [*(note for store in stores for note in store.provenance.notes)]
    notes += check_overlap(stores, [_episodes(*pair) for pair in pairs])
    _refuse_split_episodes(stores)
    episodes = (episode for pair in pairs for episode in _episodes(*pair))
    if any(store.propensities is None for store in stores):
        episodes = (replace(episode, propensities=None) for episode in episodes)
    if use := named.provenance.columns:
        rest = (x for s in stores if s.provenance.columns for x in s.provenance.columns.left_out)
        # Sets that number their tasks differently leave only the tasks' texts to go by.
        alike = all(
            x.provenance.columns and x.provenance.columns.tasks == use.tasks for x in stores
        )
        changes = {"left_out": tuple(dict.fromkeys(rest)), "tasks": use.tasks if alike else {}}
        use = use.model_copy(update=changes)
    provenance = GymProvenance(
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
    return save_episodes(path, episodes, provenance, "Joining")
