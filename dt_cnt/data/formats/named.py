"""From columns that their writer has named to episodes: which of them make the observation."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import numpy as np

from dt_cnt.data.ends import ran_out
from dt_cnt.data.episode import Episode, check_length
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.source import Entries, Entry, Request, Shard, Source
from dt_cnt.data.spaces import Nest, Space, Spaces, leaves, mapped, telling
from dt_cnt.errors import UserError

Shapes = Mapping[str, tuple[int, ...]]  # of one step, by the column's name
Get = Callable[[int, str], np.ndarray]  # an episode's rows of a column
Names = tuple[str, ...]  # of columns that are joined into one vector
MIN_PICTURE = 16  # pixels a side


@dataclass(frozen=True)
class Recording:
    """What a reader has found."""

    format: str
    path: Path
    lengths: Sequence[int]
    shapes: Shapes
    opened: Callable[[], AbstractContextManager[Get]]
    observations: Mapping[str, str]  # the columns that are such, by their key in a Dict
    action: str
    reward: str | None = None
    done: str | None = None  # true at an episode's last step if the task ended there
    following: Mapping[str, str] = field(default_factory=dict)  # the column of each's next values
    synonyms: Mapping[str, str] = field(default_factory=dict)  # an environment's key for one
    unread: Sequence[str] = ()  # cameras

    def listed(self) -> str:
        return ", ".join(f"{name} {shape}" for name, shape in self.shapes.items())

    def named(self, role: str, request: Request) -> Names:
        """Return the columns that --columns gives for a role."""
        keys, found = {column: key for key, column in self.observations.items()}, []
        for pattern in request.columns.get(role, ()):
            present = (x for x in self.shapes if x == pattern or x not in self.following.values())
            spellings = ((name, (name, keys.get(name, name))) for name in present)
            fitting = [
                name for name, both in spellings if any(fnmatchcase(x, pattern) for x in both)
            ]
            if not fitting:
                raise UserError(f"{self.path} has no column {pattern}. It has {self.listed()}.")
            found += fitting
        return tuple(dict.fromkeys(found))


def _observation(found: Recording, taken: Names, request: Request) -> Nest:
    """Return `Names`, or a dict of such. An environment's space says which columns it gives."""
    keys = {column: key for key, column in found.observations.items()}
    named = found.named("observation", request)
    columns = named or tuple(column for column in keys if column not in taken)
    by_key = {keys.get(column, column).replace("/", "."): column for column in columns}
    wanted: Space | None = request.spaces.observation if request.spaces else None
    if wanted is None:
        if columns:
            return columns if len(columns) == 1 else {k: (name,) for k, name in by_key.items()}
    elif wanted.kind == "dict":
        parts = {
            key: by_key.get(key, by_key.get(found.synonyms.get(key, ""))) for key in wanted.parts
        }
        if all(parts.values()):
            return {key: (column,) for key, column in parts.items()}
    elif named:
        return named
    elif len(alike := [name for name in columns if found.shapes[name] == wanted.shape]) == 1:
        return tuple(alike)
    raise UserError(
        f"It is not clear which columns of {found.path} are the observation"
        f"{f', a {wanted}' if wanted else ''}. It has {found.listed()}. Name them with "
        "--columns observation=A,B."
    )


def _joined(get: Get, episode: int, names: Names) -> np.ndarray:
    columns = [np.asarray(get(episode, name)) for name in names]
    if len(columns) > 1:
        return np.hstack([x.reshape(len(x), math.prod(x.shape[1:])) for x in columns])
    [steps] = columns
    picture = steps.ndim == 4 and steps.shape[3] <= 4 and min(steps.shape[1:3]) >= MIN_PICTURE
    if picture and steps.dtype.kind == "f" and 1 < steps.max() < 256 and steps.min() >= 0:
        return steps.round().astype(np.uint8)  # as Diffusion Policy keeps its pictures
    return steps


def source_of(found: Recording, request: Request) -> Source:
    if not len(found.lengths) or min(found.lengths) < 1:
        raise UserError(f"{found.path} holds no episode, or one without steps.")
    check_length(max(found.lengths), found.path)
    action = found.named("action", request) or (found.action,)
    if action[0] not in found.shapes:
        raise UserError(
            f"{found.path} has no {action[0]!r}. It has {found.listed()}. See --columns."
        )
    reward = found.named("reward", request) or ((found.reward,) if found.reward else ())
    seen = _observation(found, action + reward, request)
    used = [name for _, names in leaves(seen) for name in names]
    notices = [f"The observation is made of {', '.join(used)}."]
    if rest := [name for name in found.observations.values() if name not in (*used, *action)]:
        notices.append(f"These are left out: {', '.join(rest)}. --columns chooses.")
    if found.unread:
        notices.append(f"Cameras and encoded columns are not read: {', '.join(found.unread)}.")

    cut = ran_out(np.array(found.lengths), request.env)  # writers mark those as done too

    def load(get: Get, index: int) -> list[Episode]:
        read, final = partial(_joined, get, index), None
        if all(name in found.following for name in used):
            final = mapped(lambda names: read(tuple(map(found.following.get, names)))[-1], seen)  # type: ignore[arg-type]
        over = bool(found.done and get(index, found.done)[-1] and not cut[index])
        rewards = read(reward) if reward else None
        return [Episode(mapped(read, seen), read(action), rewards, over, final=final)]

    def entries() -> Entries:
        with found.opened() as get:
            for index, steps in enumerate(found.lengths):
                yield Entry(int(steps), partial(load, get, index))

    def example(get: Get, names: Names) -> np.ndarray:
        first = _joined(get, 0, names)
        choices = first.dtype.kind in "biu" and first.size == len(first)
        others = range(1, len(found.lengths) if choices else 0)
        return telling(first, *(_joined(get, index, names) for index in others))

    if (spaces := request.spaces) is None:
        with found.opened() as get:
            examples = mapped(partial(example, get), seen), example(get, action)
        spaces = Spaces.of_arrays(*examples, found.path)
    about = GymProvenance(source="other", spaces=spaces, env=request.env, has_rewards=bool(reward))
    return Source(found.format, about, [Shard(found.path, entries, True)], tuple(notices))
