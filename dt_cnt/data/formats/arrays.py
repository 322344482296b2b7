"""Files of arrays: D4RL's HDF5, d3rlpy's two layouts, and .npz with the same names."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dt_cnt.data.atari.emulation import STEP_LIMIT
from dt_cnt.data.atari.frames import MAX_SCREEN_BYTES, looks_like_frames, single_frames
from dt_cnt.data.episode import Episode, append_final
from dt_cnt.data.formats.columns import Columns, Concatenated, Layout, Recording, open_arrays
from dt_cnt.data.formats.dopamine import PADDING
from dt_cnt.data.formats.steps import StepReader
from dt_cnt.data.provenance import AtariProvenance
from dt_cnt.data.source import (
    DataLocation,
    Entries,
    Entry,
    ReadOptions,
    Shard,
    Source,
    reward_notices,
)
from dt_cnt.errors import UserError

MARKERS = {"terminated": "terminat(ed|ions)", "done": "(is_)?(terminal|done)s?"}
MARKERS |= {"truncated": "timeouts?|truncat(ed|ions)"}
DECLARED = MARKERS | {"observation": "(obs|observations?)(/.+)?", "action": "act(ion)?s?"}
LAYOUT = Layout(DECLARED, nested=True)
# d3rlpy marks the ends of episodes separately, so its terminals are always true terminations.
D3RLPY = Layout(DECLARED | {"terminated": "terminals", "done": ""}, nested=True)


def _read_d3rlpy_v2(file: Columns, path: Path) -> Recording:
    """Concatenate the arrays of d3rlpy's version 2, which stores each episode separately."""
    if "observations_0_0" in file:
        raise UserError(f"{path} has a tuple of observations. Only Box, Discrete and Dict work.")
    if any(file[x].size != 1 for x in file if re.fullmatch(r"num_episodes|terminated_\d+", x)):
        raise UserError(f"In {path}, 'num_episodes' and each 'terminated' should be one number.")
    count = int(file["num_episodes"][()].item())
    numbers = [i for i in range(count) if file[f"actions_{i}"].shape[:1] != (0,)]
    lengths = [len(file[f"actions_{i}"]) for i in numbers]

    def column(name: str) -> Concatenated | np.ndarray:
        if name == "terminals":
            return np.repeat([bool(file[f"terminated_{i}"][()]) for i in numbers], lengths)
        return Concatenated([file[f"{name}_{i}"] for i in numbers], f"In {path}, {name}", lengths)

    names = ["observations", "actions", "terminals", *["rewards"] * ("rewards_0" in file)]
    return Recording(path, Columns(names, column), D3RLPY, lengths=lengths)


@contextmanager
def recording(location: DataLocation, request: ReadOptions) -> Iterator[Recording]:
    path, tabular = location.path, "observation" in request.columns
    with open_arrays(path) as file:
        if "num_episodes" in file:
            yield _read_d3rlpy_v2(file, path)
        elif "episode_terminals" in file:  # d3rlpy's version 1, which may end in mid-episode
            lengths = np.diff(np.flatnonzero(file["episode_terminals"][:]), prepend=-1)
            steps = Columns((name for name in file if name != "episode_terminals"), file.read)
            yield Recording(path, steps, D3RLPY, lengths=lengths, unfinished=True)
        else:
            layout = Layout(MARKERS) if tabular else LAYOUT
            yield Recording(path, file, layout, tabular, flags_cut=True)


def _load_atari(path: Path, padded_file: bool, load: Callable[[], list[Episode]]) -> list[Episode]:
    """Load an episode, without the zero rows that dumps of DQN replay keep before each one."""
    [episode] = load()
    starts = (steps[:PADDING] for steps in (episode.frames, episode.actions, episode.rewards))
    padded = len(episode) > PADDING and not any(map(np.any, starts))
    if padded_file and not padded:  # the tail of an episode that began in an earlier checkpoint
        return []
    columns = append_final(episode).frames, episode.actions, episode.rewards
    frames, actions, rewards = (column[PADDING * padded :] for column in columns)
    terminated = episode.terminated and not (padded and len(actions) == STEP_LIMIT)
    return [Episode(single_frames(frames, path), actions, rewards, terminated)]


def _atari_source(game: str, steps: StepReader, shard: Shard) -> Source:
    path, frames = shard.path, steps.recording.columns[steps.roles["observation"][0]]
    if steps.ends.shuffled or steps.rewards is None:
        raise UserError(f"The rows of {path} are shuffled or lack rewards, so they make no games.")
    if steps.observations.is_dict or np.prod(frames.shape[1:]) > MAX_SCREEN_BYTES:
        raise UserError(f"{path} has observations of shape {frames.shape}, or several kinds.")
    starts = [0, *steps.ends.stops[:-1]][:: max(len(steps.ends.stops) // 20, 1)]
    padded = bool(np.mean([not frames[start : start + PADDING].any() for start in starts]) >= 0.5)

    def entries() -> Entries:
        with closing(shard.entries()) as listed:
            for count, load in listed:
                length = max(count - PADDING * padded, 1)
                yield Entry(length, partial(_load_atari, path, padded, load))

    provenance = AtariProvenance(
        game=game,
        source="other",
        rewards_clipped=bool((np.abs(steps.rewards) <= 1).all()),
        notes=("the file does not say how the emulator ran, so DQN replay's protocol is assumed",),
    )
    notices = *reward_notices(steps.rewards, path), *steps.notices
    return Source("d3rlpy", provenance, [replace(shard, entries=entries)], notices)


def read(location: DataLocation, request: ReadOptions) -> Source:
    path, reopen = location.path, partial(recording, location, request)
    with reopen() as given:
        steps = StepReader(given, request)
        shard = Shard(path, partial(steps.entries, reopen), True)
        shape = given.columns[steps.roles["observation"][0]].shape[1:]
        if request.is_atari(looks_like_frames(shape) and not steps.observations.is_dict):
            return _atari_source(request.resolve_game(location.game, path), steps, shard)
        return Source("arrays", steps.provenance(), [shard])
