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
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.data.episode import Episode, checked
from dt_cnt.data.provenance import AnyProvenance, Environment, GymProvenance, Provenance
from dt_cnt.data.spaces import Spaces, leaves, mapped, telling
from dt_cnt.data.store import (
    ATARI_VERSION,
    FORMAT_VERSION,
    JSON_ATTRIBUTES,
    MAX_STEPS,
    Fingerprint,
    Store,
)
from dt_cnt.errors import UserError
from dt_cnt.files import atomic
from dt_cnt.progress import Progress

DATA = Path("data")
OWN = {"format": "write_store"}
CHUNK_STEPS = 4096
CHUNK_BYTES = 128 * 84 * 84  # gzip finds most of each Atari frame in the one before


def check_free(path: Path, provenance: AnyProvenance, ignoring: tuple[str, ...] = ()) -> None:
    """Refuse to replace a file, unless it is a store that the same request made."""
    if path.is_dir():
        raise UserError(f"--out {path} is a folder. Name a file, such as {path / 'store.h5'}.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(UserError):
        old = Store(path).provenance
        origin = {key: value for key, value in old.origin.items() if key not in ignoring}
        if (old.subject, origin) == (provenance.subject, provenance.origin):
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


def _new_column(file: h5py.File, name: str, steps: np.ndarray) -> h5py.Dataset:
    shape, row = steps.shape[1:], steps[:1].nbytes
    options: dict[str, Any] = {"chunks": (max(min(CHUNK_STEPS, CHUNK_BYTES // row), 1), *shape)}
    if steps.dtype == np.uint8 and len(shape) > 1:
        options["compression"] = "gzip"
    else:
        options["rdcc_nbytes"] = 4 * options["chunks"][0] * row  # the default would keep millions
    return file.create_dataset(name, (0, *shape), steps.dtype, maxshape=(None, *shape), **options)


def save_episodes(
    path: Path,
    episodes: Iterable[Episode],
    provenance: AnyProvenance,
    label: str = "Writing",
    expected_steps: int | None = None,
) -> Store:
    fingerprint, game = Fingerprint(), getattr(provenance, "game", "")
    columns: dict[str, h5py.Dataset] = {}
    ends: list[int] = []
    terminated, origins = [], []
    with _new_hdf5(path) as (file, sink), Progress(label, expected_steps, "steps") as progress:
        for number, unchecked in enumerate(episodes):
            episode = checked(unchecked, game or provenance.spaces, f"Episode {number}")
            start = ends[-1] if ends else 0
            if start + len(episode) > MAX_STEPS:
                raise UserError(f"A store holds at most {MAX_STEPS:,} steps.")
            if getattr(provenance, "rewards_clipped", False) and np.abs(episode.rewards).max() > 1:
                raise UserError(
                    f"Episode {number} has a reward of {np.abs(episode.rewards).max():g}, so its "
                    "rewards are not clipped. On import, pass --rewards raw."
                )
            arrays = dict(leaves(episode.frames, "frames" if game else "observations"))
            for name, steps in (
                arrays | {"actions": episode.actions, "rewards": episode.rewards}
            ).items():
                if name not in columns:
                    columns[name] = _new_column(file, name, steps)
                if steps.dtype != (kind := columns[name].dtype):
                    raise UserError(
                        f"Episode {number} has {steps.dtype} {name}; the first has {kind}."
                    )
                columns[name].resize(start + len(episode), axis=0)
                columns[name][start:] = steps
            sink.check()
            fingerprint.add(episode)
            ends.append(start + len(episode))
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
        file.attrs["num_actions"] = provenance.spaces.action.size
        file.attrs["fingerprint"] = str(fingerprint)
        file.attrs["format_version"] = ATARI_VERSION if game else FORMAT_VERSION
    return Store(path)


def _as_episode(given: object) -> Episode:
    if isinstance(given, Episode):
        return given
    try:
        if isinstance(given, Mapping):
            return Episode(**{"frames" if k == "observations" else k: v for k, v in given.items()})
        if isinstance(given, tuple | list):
            return Episode(*given)
    except TypeError as error:
        raise UserError(
            f"An episode has frames, actions, rewards and optionally terminated: {error}."
        ) from None
    raise UserError(f"An episode is an Episode, a dict or a tuple, not {type(given).__name__}.")


def _of_own_task(env: Any, episodes: list[Episode], path: Path) -> GymProvenance:
    named: dict[str, Any] | None = {"id": env} if isinstance(env, str) else None
    if hasattr(env, "observation_space"):
        spaces = Spaces.of_gymnasium(env.observation_space, env.action_space, "env")
        if spec := env.spec:
            options = {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
            named = {"id": spec.id, "options": options, "max_steps": spec.max_episode_steps}
    elif env is not None and not named:
        raise UserError(f"env is a Gymnasium environment or its id, not {type(env).__name__}.")
    elif not episodes:
        raise UserError(f"There is no whole episode to write to {path}.")
    else:
        try:
            seen = mapped(telling, *(episode.frames for episode in episodes))
            spaces = Spaces.of_arrays(seen, telling(*(e.actions for e in episodes)), "the episodes")
        except (KeyError, IndexError, TypeError):
            raise UserError("The episodes do not all have the same kind of observation.") from None
        if spaces.observation.shape == FRAME_SHAPE and env is None:
            raise UserError("For Atari's frames, pass game=. For another task's, pass env=.")
    environment = build(Environment, named) if named else None
    return GymProvenance(source="other", spaces=spaces, env=environment, origin=OWN)


def write_store(
    path: str | Path,
    episodes: Iterable[Episode | Mapping[str, Any] | tuple[Any, ...]],
    *,
    game: str | None = None,
    env: Any = None,
    rewards_clipped: bool = False,
    sticky: float = 0.25,
    noop_max: int = 0,
    max_pool: bool = True,
    overwrite: bool = False,
) -> Store:
    """Write your own recordings as a store, whose source is `other`.

    Each episode is an `Episode`, or a dict or tuple of its fields. On Atari, give the `game`; the
    other keywords say how the emulator ran, so that play and `verify` can run it the same way. For
    any other task, `env` is the environment or its id, or is left out.
    """
    path, made = Path(path).expanduser(), map(_as_episode, episodes)
    if path.is_file() and path.stat().st_size and not overwrite:
        raise UserError(f"{path} exists. Choose another path, or pass overwrite=True.")
    if game is None:
        listed = [] if hasattr(env, "observation_space") else list(made)  # to read spaces off
        return save_episodes(path, listed or made, _of_own_task(env, listed, path))
    if env is not None:
        raise UserError("Pass game= for Atari or env= for another task, not both.")
    provenance = Provenance(
        game=canonical_game(game),
        source="other",
        rewards_clipped=rewards_clipped,
        protocol=build(Emulation, {"sticky": sticky, "noop_max": noop_max, "max_pool": max_pool}),
        origin=OWN,
    )
    return save_episodes(path, made, provenance)
