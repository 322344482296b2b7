"""Episodes that a reader holds in memory: pickled lists, and Stable-Baselines' and imitation's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dt_cnt.data.ends import FLAGS, ran_out
from dt_cnt.data.environment import Environment
from dt_cnt.data.episode import Episode
from dt_cnt.data.formats import pickles
from dt_cnt.data.formats.columns import Columns, opened
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.source import Entries, Entry, Found, Request, Shard, Source
from dt_cnt.data.spaces import Spaces, mapped, telling
from dt_cnt.engine import limits
from dt_cnt.errors import UserError

SUFFIXES = ".pkl", ".pickle"
NAMES = {
    "observations": ("observations", "observation", "obs"),
    "actions": ("actions", "action", "acts"),
    "rewards": ("rewards", "reward", "rews", "rew", "r"),
    "next": ("next_observations", "next_observation", "next_obs", "obs_next"),
    "terminated": FLAGS["terminated"],
    "done": (*FLAGS["done"], "terminal", "done"),
    "timeout": (*FLAGS["timeout"], "timeout"),
}


class Listed(NamedTuple):
    episodes: Sequence[tuple[int, Callable[[], Episode]]]  # each one's steps, and its maker
    spaces: Spaces
    has_rewards: bool
    notices: tuple[str, ...] = ()
    shuffled: bool = False

    def provenance(self, env: Environment | None) -> GymProvenance:
        about: dict[str, Any] = {"has_rewards": self.has_rewards, "shuffled": self.shuffled}
        return GymProvenance(source="other", spaces=self.spaces, env=env, **about)


def source_of(format: str, path: Path, listed: Listed, request: Request) -> Source:
    def entries() -> Entries:
        for steps, make in listed.episodes:
            yield Entry(steps, partial(lambda make: [make()], make))

    about = listed.provenance(request.env)
    return Source(format, about, [Shard(path, entries, True)], listed.notices)


def recognises(file: Columns) -> bool:
    return "obs" in file and ("episode_starts" in file or "indices" in file)


def _by_role(given: Any, path: Path) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UserError(f"{path} should hold a list of episodes, each a dict of arrays.")
    keys = {role: key for role, names in NAMES.items() for key in names[::-1] if key in given}
    held = ", ".join(map(str, given))
    if not {"observations", "actions"} <= set(keys):
        raise UserError(f"An episode of {path} needs observations and actions. It has {held}.")
    if "rewards" not in keys and any(str(key).lower().startswith("rew") for key in given):
        raise UserError(f"An episode of {path} has {held}. Name its rewards 'rewards'.")
    if unread := [key for key in keys.values() if given[key] is pickles.UNREAD]:
        raise UserError(f"In {path}, {unread[0]!r} is an array of objects. Save it as numbers.")
    return {role: given[key] for role, key in keys.items() if given[key] is not None}


def _episode(found: dict[str, Any], out_of_time: bool) -> Episode:
    """Many writers mark an episode as done when its time runs out, too."""
    ends = "terminated", "done", "timeout"
    last = {role: bool(np.ravel(found[role])[-1]) for role in ends if role in found}
    cut = last.get("timeout") or out_of_time
    over = last.get("terminated", last.get("done", True) and not cut)
    seen, actions = (mapped(np.asarray, found[role]) for role in ("observations", "actions"))
    final = mapped(itemgetter(-1), found["next"]) if "next" in found else None
    return Episode(seen, actions, found.get("rewards"), over, final=final)


def _of_arrays(file: Columns, path: Path) -> list[dict[str, Any]]:
    """imitation keeps each episode's final observation among the others."""
    names = [name for role in ("actions", "rewards") for name in NAMES[role] if name in file]
    imitation, steps = "indices" in file, len(file[names[0]])
    starts = [0, *file["indices"][:]] if imitation else np.flatnonzero(file["episode_starts"][:])
    if len(file["obs"]) != steps + imitation * len(starts) or starts[0]:
        raise UserError(f"In {path}, 'obs' does not fit the actions and the episodes' starts.")
    return [
        {name: file[name][a:b] for name in names}
        | {"obs": file["obs"][a + imitation * i : b + imitation * (i + 1)]}
        | ({"done": file["terminal"][i]} if "terminal" in file else {})
        for i, (a, b) in enumerate(pairwise([*starts, steps]))
    ]


def read(found: Found, request: Request) -> Source:
    path = found.path
    try:
        if path.suffix.lower() not in SUFFIXES:
            with opened(path) as file:
                given = _of_arrays(file, path)
        elif 4 * path.stat().st_size > limits.memory():
            raise UserError(f"{path} is over the limit of a quarter of this machine's memory.")
        else:
            given = pickles.load(path.read_bytes(), path, list)
        given = [_by_role(one, path) for one in given]
        cut = ran_out(np.array([len(one["actions"]) for one in given]), request.env)
        episodes = list(map(_episode, given, cut))
        seen = mapped(telling, *(episode.frames for episode in episodes))
        actions = telling(*(episode.actions for episode in episodes))
    except (LookupError, TypeError):
        raise UserError(f"{path} does not hold episodes of one kind, each with steps.") from None
    makers = [(len(episode), partial(replace, episode)) for episode in episodes]
    spaces = request.spaces or Spaces.of_arrays(seen, actions, path)
    return source_of(
        "episodes", path, Listed(makers, spaces, episodes[0].rewards is not None), request
    )
