"""Episodes that a reader holds in memory: pickled lists, and Stable-Baselines' and imitation's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dt_cnt.data.ends import ran_out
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
    "rewards": ("rewards", "reward", "rews"),
    "next": ("next_observations", "next_observation", "next_obs"),
    "done": ("terminals", "terminal", "dones", "done", "terminated", "terminations"),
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


def _episode(given: Any, path: Path) -> Episode:
    if not isinstance(given, Mapping):
        raise UserError(f"{path} should hold a list of episodes, each a dict of arrays.")
    found = {
        role: next((given[n] for n in names if n in given), None) for role, names in NAMES.items()
    }
    if found["observations"] is None or found["actions"] is None:
        held = ", ".join(map(str, given))
        raise UserError(f"An episode of {path} needs observations and actions. It has {held}.")
    seen, actions = (mapped(np.asarray, found[role]) for role in ("observations", "actions"))
    final = None if found["next"] is None else mapped(itemgetter(-1), found["next"])
    over = found["done"] is None or bool(np.ravel(found["done"])[-1])
    return Episode(seen, actions, found["rewards"], over, final=final)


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
        episodes = [_episode(one, path) for one in given]
        seen = mapped(telling, *(episode.frames for episode in episodes))
        actions = telling(*(episode.actions for episode in episodes))
    except (LookupError, TypeError):
        raise UserError(f"{path} does not hold episodes of one kind, each with steps.") from None
    # These writers mark an episode as done when its time runs out, too.
    cut = ran_out(np.array(list(map(len, episodes))), request.env)
    makers = [
        (len(episode), partial(replace, episode, terminated=episode.terminated and not out))
        for episode, out in zip(episodes, cut, strict=True)
    ]
    spaces = request.spaces or Spaces.of_arrays(seen, actions, path)
    return source_of(
        "episodes", path, Listed(makers, spaces, episodes[0].rewards is not None), request
    )
