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
from dt_cnt.data.episode import Episode
from dt_cnt.data.formats.columns import Columns, Concatenated, Layout, Recording, opened
from dt_cnt.data.formats.dopamine import PADDING
from dt_cnt.data.formats.steps import Steps
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.source import Entries, Entry, Found, Request, Shard, Source, reward_notices
from dt_cnt.errors import UserError

FLAGS = {"terminated": "terminat(ed|ions)", "done": "(is_)?(terminal|done)s?"}
FLAGS |= {"truncated": "timeouts?|truncat(ed|ions)"}
DECLARED = FLAGS | {"observation": "(obs|observations?)(/.+)?", "action": "act(ion)?s?"}
LAYOUT = Layout(DECLARED, nested=True)
# d3rlpy says where episodes end by other means, so its terminals are never timeouts.
D3RLPY = Layout(DECLARED | {"terminated": "terminals", "done": ""}, nested=True)


def _of_episodes(file: Columns, path: Path) -> Recording:
    """d3rlpy's version 2 has arrays for each episode."""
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
def recording(found: Found, request: Request) -> Iterator[Recording]:
    path, tabular = found.path, "observation" in request.columns
    with opened(path) as file:
        if "num_episodes" in file:
            yield _of_episodes(file, path)
        elif "episode_terminals" in file:  # d3rlpy's version 1, whose last rows may end no episode
            lengths = np.diff(np.flatnonzero(file["episode_terminals"][:]), prepend=-1)
            steps = Columns((name for name in file if name != "episode_terminals"), file.read)
            yield Recording(path, steps, D3RLPY, lengths=lengths, unfinished=True)
        else:
            layout = Layout(FLAGS) if tabular else LAYOUT
            yield Recording(path, file, layout, tabular, flags_cut=True)


def _game(path: Path, padded_file: bool, load: Callable[[], list[Episode]]) -> list[Episode]:
    """Dumps of DQN replay keep Dopamine's rows of zeros before each episode."""
    [found] = load()
    starts = (steps[:PADDING] for steps in (found.frames, found.actions, found.rewards))
    padded = len(found) > PADDING and not any(map(np.any, starts))
    if padded_file and not padded:  # it is the tail of an episode that a checkpoint cut
        return []
    seen = found.frames if found.final is None else np.concatenate([found.frames, [found.final]])
    seen, actions, rewards = (x[PADDING * padded :] for x in (seen, found.actions, found.rewards))
    over = found.terminated and not (padded and len(actions) == STEP_LIMIT)
    return [Episode(single_frames(seen, path), actions, rewards, over)]


def _of_game(game: str, steps: Steps, shard: Shard) -> Source:
    path, seen = shard.path, steps.found.columns[steps.roles["observation"][0]]
    if steps.ends.shuffled or steps.rewards is None:
        raise UserError(f"The rows of {path} are shuffled or lack rewards, so they make no games.")
    if isinstance(steps.seen.parts, dict) or np.prod(seen.shape[1:]) > MAX_SCREEN_BYTES:
        raise UserError(f"{path} has observations of shape {seen.shape}, or several kinds.")
    starts = [0, *steps.ends.stops[:-1]][:: max(len(steps.ends.stops) // 20, 1)]
    padded = bool(np.mean([not seen[start : start + PADDING].any() for start in starts]) >= 0.5)

    def entries() -> Entries:
        with closing(shard.entries()) as found:
            for count, load in found:
                yield Entry(max(count - PADDING * padded, 1), partial(_game, path, padded, load))

    provenance = Provenance(
        game=game,
        source="other",
        rewards_clipped=bool((np.abs(steps.rewards) <= 1).all()),
        notes=("the file does not say how the emulator ran, so DQN replay's protocol is assumed",),
    )
    notices = *reward_notices(steps.rewards, path), *steps.notices
    return Source("d3rlpy", provenance, [replace(shard, entries=entries)], notices)


def read(found: Found, request: Request) -> Source:
    path, reopen = found.path, partial(recording, found, request)
    with reopen() as given:
        steps = Steps(given, request)
        shard = Shard(path, partial(steps.entries, reopen), True)
        shape = given.columns[steps.roles["observation"][0]].shape[1:]
        if request.is_atari(looks_like_frames(shape) and not isinstance(steps.seen.parts, dict)):
            return _of_game(request.settle_game(found.game, path), steps, shard)
        return Source("arrays", steps.provenance(), [shard])
