"""d3rlpy's HDF5 dumps: version 2.1, with datasets for each episode, and the flat version 1."""

from functools import partial
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np

from dt_cnt.data.atari.emulation import STEP_LIMIT
from dt_cnt.data.atari.frames import single_frames
from dt_cnt.data.episode import Episode, check_length
from dt_cnt.data.formats.dopamine import PADDING
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.source import Entries, Entry, Found, Part, Request, Source, reward_notices
from dt_cnt.data.store import dataset, open_hdf5
from dt_cnt.errors import UserError

MAX_ROW_BYTES = 250 * 160 * 3  # the largest screen
# The suffix of its datasets' names, its rows in them, and whether it terminated.
Span = tuple[str, slice, bool]


def recognises(file: h5py.File) -> bool:
    return "num_episodes" in file or {"observations", "terminals"} <= set(file)


def _vector(file: h5py.File, name: str, rows: slice = slice(None)) -> np.ndarray:
    column = dataset(file, name, "biuf")
    if column.ndim == 0 or column.shape[1:] not in ((), (1,)):
        raise UserError(
            f"{file.filename}: {name!r} has shape {column.shape}, not one number a step."
        )
    return np.asarray(column[rows]).reshape(-1)


def _scalar(file: h5py.File, name: str) -> int:
    found = dataset(file, name, "biuf")
    if found.size != 1:
        raise UserError(f"{file.filename}: {name!r} should be one number.")
    return int(np.asarray(found[()]).item())


def _steps(file: h5py.File, suffix: str) -> int:
    names = [f"{column}{suffix}" for column in ("observations", "actions", "rewards")]
    lengths = {name: dataset(file, name, "biuf").shape[:1] for name in names}
    if len(set(lengths.values())) > 1 or not lengths[names[0]]:
        raise UserError(f"{file.filename}: these should be equally long: {lengths}.")
    return int(lengths[names[0]][0])


def _spans(file: h5py.File) -> list[Span]:
    if "num_episodes" in file:
        return [
            (f"_{i}", slice(0, _steps(file, f"_{i}")), bool(_scalar(file, f"terminated_{i}")))
            for i in range(_scalar(file, "num_episodes"))
        ]
    terminals = _vector(file, "terminals") != 0
    ends = _vector(file, "episode_terminals") != 0 if "episode_terminals" in file else terminals
    if not len(terminals) == len(ends) == _steps(file, ""):
        raise UserError(f"{file.filename} has not one terminal flag for each step.")
    edges = [0, *((terminals | ends).nonzero()[0] + 1).tolist()]
    return [("", slice(start, stop), bool(terminals[stop - 1])) for start, stop in pairwise(edges)]


def _frames(file: h5py.File, suffix: str, rows: slice) -> np.ndarray:
    observations = dataset(file, f"observations{suffix}", "iuf")
    if observations.nbytes > MAX_ROW_BYTES * len(observations):
        raise UserError(f"{file.filename} has observations of shape {observations.shape}.")
    return single_frames(observations[rows], file.filename)


def _padded(file: h5py.File, span: Span) -> bool:
    """Say whether an episode starts with Dopamine's zero rows, as dumps of DQN replay do."""
    suffix, rows, _ = span
    head = slice(rows.start, rows.start + PADDING)
    if rows.stop <= head.stop or _frames(file, suffix, head).any():
        return False
    return not any(_vector(file, name + suffix, head).any() for name in ("actions", "rewards"))


def _load(path: Path, span: Span, whole_if_padded: bool) -> list[Episode]:
    suffix, rows, over = span
    check_length(rows.stop - rows.start, path)
    with open_hdf5(path) as file:
        padded = _padded(file, span)
        if (whole_if_padded and not padded) or rows.stop == rows.start:
            return []
        rows = slice(rows.start + PADDING if padded else rows.start, rows.stop)
        actions, rewards = (_vector(file, name + suffix, rows) for name in ("actions", "rewards"))
        over = over and not (padded and len(actions) == STEP_LIMIT)
        return [Episode(_frames(file, suffix, rows), actions, rewards, over)]


def _entries(path: Path, spans: list[Span], padded: bool) -> Entries:
    for span in spans:
        steps = span[1].stop - span[1].start - (PADDING if padded else 0)
        yield Entry(max(steps, 1), partial(_load, path, span, padded))


def read(found: Found, request: Request) -> Source:
    game = request.settle_game(found.game, found.path)
    with open_hdf5(found.path) as file:
        spans = _spans(file)
        # In a padded dump, an episode without padding is the tail of one that a checkpoint cut.
        probes = spans[:: max(len(spans) // 20, 1)]
        padded = 2 * sum(_padded(file, span) for span in probes) >= max(len(probes), 1)
        steps = 0 if "num_episodes" in file else _steps(file, "")  # of a flat file
        suffixes = {span[0] for span in spans}
        rewards = np.concatenate([[], *(_vector(file, f"rewards{s}") for s in suffixes)])
    provenance = Provenance(
        game=game,
        source="other",
        rewards_clipped=bool((np.abs(rewards) <= 1).all()),
        notes=("the file does not say how the emulator ran, so DQN replay's protocol is assumed",),
    )
    notices = reward_notices(rewards, found.path)
    if steps > (taken := spans[-1][1].stop if spans else 0):
        notices += (f"The last {steps - taken:,} steps of {found.path} end no episode.",)
    part = Part(found.path, partial(_entries, found.path, spans, padded), True)
    return Source("d3rlpy", provenance, [part], notices)
