"""Writing a store, one episode at a time."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dt_cnt.config import build
from dt_cnt.data.atari.emulation import FRAME_SHAPE, Emulation
from dt_cnt.data.atari.games import NUM_ACTIONS, canonical_game
from dt_cnt.data.episode import Episode, checked
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.store import FORMAT_VERSION, JSON_ATTRIBUTES, MAX_STEPS, Fingerprint, Store
from dt_cnt.errors import UserError
from dt_cnt.files import atomic
from dt_cnt.progress import Progress

DATA = Path("data")
CHUNK_STEPS = 4096
COLUMN_CACHE = 4 * 4 * CHUNK_STEPS  # bytes; HDF5's default would keep millions of finished steps
CHUNK_FRAMES = 128  # gzip finds most of each frame in the one before


def check_free(path: Path, provenance: Provenance, ignoring: tuple[str, ...] = ()) -> None:
    """Refuse to replace a file, unless it is a store that the same request made."""
    if path.is_dir():
        raise UserError(f"--out {path} is a folder. Name a file, such as {path / 'store.h5'}.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(UserError):
        old = Store(path).provenance
        origin = {key: value for key, value in old.origin.items() if key not in ignoring}
        if (old.game, origin) == (provenance.game, provenance.origin):
            return
    raise UserError(f"{path} holds other data. Choose another --out, or pass --overwrite.")


class _Sink(io.FileIO):
    """A file that keeps a failed write to itself. HDF5 can crash once it has seen one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while len(rest) and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.error = self.error or error
        return size or 0

    def check(self) -> None:
        if self.error:
            raise self.error


@contextmanager
def _new_hdf5(path: Path) -> Iterator[tuple[h5py.File, _Sink]]:
    with atomic(path) as temporary, _Sink(temporary, "w+") as sink:
        try:
            with h5py.File(sink, "w") as file:
                yield file, sink
        finally:
            if sink.error:  # which is the cause of whatever else went wrong
                raise OSError(sink.error.errno, sink.error.strerror, str(path)) from None


def save_episodes(
    path: Path,
    episodes: Iterable[Episode],
    provenance: Provenance,
    label: str = "Writing",
    expected_steps: int | None = None,
) -> Store:
    fingerprint = Fingerprint()
    ends, terminated, origins = [], [], []
    with _new_hdf5(path) as (file, sink), Progress(label, expected_steps, "steps") as progress:
        frames = file.create_dataset(
            "frames",
            (0, *FRAME_SHAPE),
            np.uint8,
            maxshape=(None, *FRAME_SHAPE),
            chunks=(CHUNK_FRAMES, *FRAME_SHAPE),
            compression="gzip",
        )
        actions, rewards = (
            file.create_dataset(
                name, (0,), kind, maxshape=(None,), chunks=(CHUNK_STEPS,), rdcc_nbytes=COLUMN_CACHE
            )
            for name, kind in (("actions", "<i4"), ("rewards", "<f4"))
        )
        for number, unchecked in enumerate(episodes):
            episode = checked(unchecked, provenance.game, f"Episode {number}")
            start = len(frames)
            if start + len(episode) > MAX_STEPS:
                raise UserError(f"A store holds at most {MAX_STEPS:,} steps.")
            if provenance.rewards_clipped and np.abs(episode.rewards).max() > 1:
                raise UserError(
                    f"Episode {number} has a reward of {np.abs(episode.rewards).max():g}, so its "
                    "rewards are not clipped. On import, pass --rewards raw."
                )
            columns = episode.frames, episode.actions, episode.rewards
            for column, values in zip((frames, actions, rewards), columns, strict=True):
                column.resize(start + len(episode), axis=0)
                column[start:] = values
            sink.check()
            fingerprint.add(episode)
            ends.append(len(frames))
            terminated.append(episode.terminated)
            origins.append(episode.origin)
            progress.advance(len(episode))
        if not ends:
            raise UserError(f"There is no whole episode to write to {path}.")
        file["episode_ends"] = np.array(ends, np.int64)
        file["terminated"] = np.array(terminated, bool)
        file["origins"] = np.array(origins, np.float64)
        for name, value in provenance.model_dump(mode="json").items():
            file.attrs[name] = json.dumps(value) if name in JSON_ATTRIBUTES else value
        file.attrs["differences"] = json.dumps(provenance.differences())
        file.attrs["num_actions"] = NUM_ACTIONS[provenance.game]
        file.attrs["fingerprint"] = str(fingerprint)
        file.attrs["format_version"] = FORMAT_VERSION
    return Store(path)


def _as_episode(given: object) -> Episode:
    if isinstance(given, Episode):
        return given
    try:
        if isinstance(given, Mapping):
            return Episode(**given)
        if isinstance(given, tuple | list):
            return Episode(*given)
    except TypeError as error:
        raise UserError(
            f"An episode has frames, actions, rewards and optionally terminated: {error}."
        ) from None
    raise UserError(f"An episode is an Episode, a dict or a tuple, not {type(given).__name__}.")


def write_store(
    path: str | Path,
    episodes: Iterable[Episode | Mapping[str, Any] | tuple[Any, ...]],
    *,
    game: str,
    rewards_clipped: bool = False,
    sticky: float = 0.25,
    noop_max: int = 0,
    max_pool: bool = True,
    overwrite: bool = False,
) -> Store:
    """Write your own recordings as a store, whose source is `other`.

    Each episode is an `Episode`, or a dict or tuple of its fields. The keywords say how the
    emulator ran, so that play and `verify` can run it the same way.
    """
    path = Path(path).expanduser()
    provenance = Provenance(
        game=canonical_game(game),
        source="other",
        rewards_clipped=rewards_clipped,
        protocol=build(Emulation, {"sticky": sticky, "noop_max": noop_max, "max_pool": max_pool}),
        origin={"format": "write_store"},
    )
    if path.is_file() and path.stat().st_size and not overwrite:
        raise UserError(f"{path} exists. Choose another path, or pass overwrite=True.")
    return save_episodes(path, map(_as_episode, episodes), provenance)
