"""Files of arrays: D4RL's HDF5, d3rlpy's two layouts, and .npz with the same names."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dt_cnt.data.atari.emulation import STEP_LIMIT
from dt_cnt.data.atari.frames import MAX_SCREEN_BYTES, looks_like_frames, single_frames
from dt_cnt.data.ends import FLAGS, Marks, find_ends
from dt_cnt.data.episode import Episode, check_length
from dt_cnt.data.formats.columns import Columns, opened
from dt_cnt.data.formats.dopamine import PADDING
from dt_cnt.data.provenance import GymProvenance, Provenance
from dt_cnt.data.source import Entries, Entry, Found, Request, Shard, Source, reward_notices
from dt_cnt.data.spaces import Nest, Spaces, leaves, mapped, telling
from dt_cnt.errors import UserError

STEP = "observations", "actions", "rewards"
NEXT = "next_observations"
BLOCK_VALUES = 1 << 22  # compared at a time


class Span(NamedTuple):
    """Where an episode lies."""

    suffix: str  # of its arrays' names: d3rlpy's version 2 has arrays for each episode
    start: int
    stop: int
    terminated: bool
    has_final: bool = False


def recognises(file: Columns) -> bool:
    return "num_episodes" in file or "observations" in file


def has_rewards(file: Columns) -> bool:
    """Demonstrations need none, but a misspelt name must not pass for that."""
    return any(name.lower().startswith("rew") or name == "r" for name in file)


def _columns(file: Columns, suffix: str, path: Path) -> list[Nest]:
    names = [f"{name}{suffix}" for name in STEP]
    if f"{names[0]}_0" in file:
        raise UserError(f"{path} has a tuple of observations. Only Box, Discrete and Dict work.")
    names = names if has_rewards(file) else names[:2]
    if missing := [name for name in names if name not in file]:
        held = ", ".join(list(file)[:12]) or "nothing"
        raise UserError(f"{path} has no {missing[0]!r}. It has {held}.")
    names += [NEXT] if NEXT in file and not suffix else []
    columns = [file[name] for name in names]
    if any(isinstance(file[name], Mapping) for name in names[1:] if name != NEXT):
        raise UserError(f"In {path}, the actions and the rewards should each be one array.")
    lengths = {
        n: a.shape[:1] for key, c in zip(names, columns, strict=True) for n, a in leaves(c, key)
    }
    if len(set(lengths.values())) > 1 or not next(iter(lengths.values())):
        raise UserError(f"In {path}, these should be equally long: {lengths}.")
    return columns if f"rewards{suffix}" in names else [*columns[:2], None, *columns[2:]]


def _flags(file: Columns, names: tuple[str, ...], steps: int, path: Path) -> np.ndarray | None:
    found = []
    for name in (name for name in names if name in file):
        shape = getattr(file[name], "shape", None)
        if shape not in ((steps,), (steps, 1)) or not np.isin(flags := file[name][:], (0, 1)).all():
            raise UserError(f"In {path}, {name!r} should be 0 or 1 for each of {steps:,} steps.")
        found.append(flags.ravel() != 0)
    return np.any(found, axis=0) if found else None


def jumps(seen: Nest, following: Nest, steps: int, path: object) -> np.ndarray:
    """Mark the rows whose next observation is not the next row's."""
    now, later = dict(leaves(seen)), dict(leaves(following))
    if {k: a.shape for k, a in now.items()} != {k: a.shape for k, a in later.items()}:
        raise UserError(f"In {path}, {NEXT!r} should have the shape of 'observations'.")
    found = np.zeros(steps, bool)
    for key, column in now.items():
        coarser = min(column.dtype, later[key].dtype, key=lambda kind: kind.itemsize)
        size = max(BLOCK_VALUES // max(math.prod(column.shape[1:]), 1), 1)
        for first in range(0, steps - 1, size):
            stop = min(first + size, steps - 1)
            a, b = column[first + 1 : stop + 1], later[key][first:stop]
            differ = a.astype(coarser) != b.astype(coarser)
            found[first:stop] |= differ.reshape(len(differ), -1).any(1)
    return found


def _number(file: Columns, name: str, path: Path) -> int:
    if getattr(file[name], "size", None) != 1:
        raise UserError(f"In {path}, {name!r} should be one number.")
    return int(np.asarray(file[name][()]).item())


def _spans(file: Columns, path: Path, request: Request) -> tuple[list[Span], tuple[str, ...], bool]:
    """Return the episodes, notices, and whether the rows are shuffled."""
    if "num_episodes" in file:
        suffixes = (f"_{i}" for i in range(_number(file, "num_episodes", path)))
        spans = [
            Span(s, 0, len(_columns(file, s, path)[1]), bool(_number(file, f"terminated{s}", path)))
            for s in suffixes
        ]
        if not spans:
            raise UserError(f"{path} holds no whole episode.")
        return spans, (), False
    seen, actions, _, *following = _columns(file, "", path)
    steps = len(actions)
    flags = {kind: _flags(file, names, steps, path) for kind, names in FLAGS.items()}
    jump = jumps(seen, following[0], steps, path) if following and steps else None
    ends = find_ends(Marks(**flags, jump=jump), steps, request.env, path)
    # Behind an autoreset, what follows an episode's last step is the next one's first observation.
    final = jump is not None and bool(jump.any() or ends.stops[0] == steps)
    edges = zip(pairwise([0, *ends.stops.tolist()]), ends.terminated.tolist(), strict=True)
    return [Span("", a, b, over, final) for (a, b), over in edges], ends.notices, ends.shuffled


def _episode(columns: list[Nest], span: Span) -> Episode:
    rows = itemgetter(slice(span.start, span.stop))
    seen, actions = (mapped(rows, column) for column in columns[:2])
    rewards = None if columns[2] is None else rows(columns[2])
    if not span.has_final:
        return Episode(seen, actions, rewards, span.terminated)
    final = mapped(lambda c, like: c[span.stop - 1].astype(like.dtype), columns[3], seen)
    return Episode(seen, actions, rewards, span.terminated, final=final)


Load = Callable[[list[Nest], Span], list[Episode]]


def _entries(path: Path, spans: list[Span], load: Load, padding: int = 0) -> Entries:
    with opened(path) as file:
        suffix, columns = None, []
        for span in spans:
            if span.suffix != suffix:
                suffix, columns = span.suffix, _columns(file, span.suffix, path)
            check_length(span.stop - span.start, path)
            yield Entry(max(span.stop - span.start - padding, 1), partial(load, columns, span))


def _padded(columns: list[Nest], span: Span) -> bool:
    """Say whether an episode starts with Dopamine's zero rows, as dumps of DQN replay do."""
    if span.stop - span.start <= PADDING:
        return False
    return not any(column[span.start : span.start + PADDING].any() for column in columns[:3])


def _game(path: Path, padded_file: bool, columns: list[Nest], span: Span) -> list[Episode]:
    padded = _padded(columns, span)
    # In a padded dump, an episode without padding is the tail of one that a checkpoint cut.
    if (padded_file and not padded) or span.stop == span.start:
        return []
    found = _episode(columns, span._replace(start=span.start + PADDING * padded))
    seen = found.frames if found.final is None else np.concatenate([found.frames, [found.final]])
    over = found.terminated and not (padded and len(found) == STEP_LIMIT)
    return [Episode(single_frames(seen, path), found.actions, found.rewards, over)]


def _of_game(game: str, file: Columns, spans: list[Span], path: Path) -> Source:
    by_suffix = {s: _columns(file, s, path) for s in dict.fromkeys(span.suffix for span in spans)}
    for seen, *_ in by_suffix.values():
        if isinstance(seen, Mapping) or seen.nbytes > MAX_SCREEN_BYTES * len(seen):
            raise UserError(f"{path} has observations of shape {getattr(seen, 'shape', 'Dict')}.")
    probes = spans[:: max(len(spans) // 20, 1)]
    padded = 2 * sum(_padded(by_suffix[span.suffix], span) for span in probes) >= len(probes)
    rewards = np.concatenate([columns[2][:].ravel() for columns in by_suffix.values()])
    provenance = Provenance(
        game=game,
        source="other",
        rewards_clipped=bool((np.abs(rewards) <= 1).all()),
        notes=("the file does not say how the emulator ran, so DQN replay's protocol is assumed",),
    )
    entries = partial(_entries, path, spans, partial(_game, path, padded), PADDING * padded)
    return Source("d3rlpy", provenance, [Shard(path, entries, True)], reward_notices(rewards, path))


def read(found: Found, request: Request) -> Source:
    path = found.path
    with opened(path) as file:
        spans, notices, shuffled = _spans(file, path, request)
        columns = [_columns(file, s, path) for s in dict.fromkeys(span.suffix for span in spans)]
        if request.is_atari(looks_like_frames(getattr(columns[0][0], "shape", ())[1:])):
            if shuffled or columns[0][2] is None:
                raise UserError(
                    f"The rows of {path} are shuffled or lack rewards, so they make no games."
                )
            source = _of_game(request.settle_game(found.game, path), file, spans, path)
            return source.noting(notices)
        try:
            seen, actions = (mapped(telling, *(one[i] for one in columns)) for i in (0, 1))
        except (KeyError, TypeError):
            raise UserError(
                f"The episodes of {path} differ in their kind of observation."
            ) from None
        spaces = request.spaces or Spaces.of_arrays(seen, actions, path)
        name = "d3rlpy" if "num_episodes" in file else "arrays"
    provenance = GymProvenance(
        source="other",
        spaces=spaces,
        env=request.env,
        shuffled=shuffled,
        has_rewards=columns[0][2] is not None,
    )
    entries = partial(_entries, path, spans, lambda columns, span: [_episode(columns, span)])
    return Source(name, provenance, [Shard(path, entries, True)], notices)
