"""Writing a store, one episode at a time."""

import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dt_cnt.data.episode import Episode, checked
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.spaces import leaves
from dt_cnt.data.store import ATARI_VERSION, JSON_ATTRIBUTES, MAX_STEPS, Store, hash_episode, seal
from dt_cnt.errors import UserError
from dt_cnt.files import atomic
from dt_cnt.progress import Progress
from dt_cnt.upgrade import FORMAT_VERSION

CHUNK_STEPS = 4096
CHUNK_BYTES = 128 * 84 * 84  # large chunks compress well, since consecutive frames are alike


def check_overwrite(
    path: Path, provenance: Provenance, ignoring: tuple[str, ...] = ()
) -> Store | None:
    """Refuse to overwrite a file, unless it is a store that was made with the same options.

    Return that store, if there is one.
    """
    if path.is_dir():
        raise UserError(f"--out {path} is a folder. Name a file, such as {path / 'store.h5'}.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return None
    with suppress(UserError):
        store = Store(path)
        old = store.provenance
        origin = {key: value for key, value in old.origin.items() if key not in ignoring}
        if (old.subject, origin) == (provenance.subject, provenance.origin):
            return store
    raise UserError(f"{path} holds other data. Choose another --out, or pass --overwrite.")


class _DeferredErrorFile(io.FileIO):
    """A file that reports a failed write only in `check`, because HDF5 can crash on seeing one."""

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
def _new_hdf5(path: Path) -> Iterator[tuple[h5py.File, _DeferredErrorFile]]:
    with atomic(path) as temporary, _DeferredErrorFile(temporary, "w+") as sink:
        try:
            with h5py.File(sink, "w") as file:
                yield file, sink
        finally:
            if sink.error:  # the failed write is the real cause of any other error
                raise OSError(sink.error.errno, sink.error.strerror, str(path)) from None


def _new_column(file: h5py.File, name: str, steps: np.ndarray) -> h5py.Dataset:
    shape, row = steps.shape[1:], steps[:1].nbytes
    options: dict[str, Any] = {"chunks": (max(min(CHUNK_STEPS, CHUNK_BYTES // row), 1), *shape)}
    if steps.dtype == np.uint8 and len(shape) > 1:
        options["compression"] = "gzip"
    else:
        options["rdcc_nbytes"] = 4 * options["chunks"][0] * row  # caps HDF5's chunk cache
    return file.create_dataset(name, (0, *shape), steps.dtype, maxshape=(None, *shape), **options)


class _Columns:
    """Appendable HDF5 datasets. Short episodes are buffered, since larger writes are far faster."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.columns: dict[str, h5py.Dataset] = {}
        self.pending: dict[str, list[np.ndarray]] = defaultdict(list)
        self.types: dict[str, np.dtype[Any]] = {}
        self.size = 0  # of the pending arrays, in bytes

    def add(self, arrays: dict[str, np.ndarray], where: str) -> None:
        for name, steps in arrays.items():
            if steps.dtype != (first := self.types.setdefault(name, steps.dtype)):
                raise UserError(f"{where} has {steps.dtype} {name}; the first has {first}.")
            self.pending[name].append(steps.copy())  # the caller may use its arrays again
            self.size += steps.nbytes
        if self.size > CHUNK_BYTES:
            self.flush()

    def add_frame(self, path: str, frame: np.ndarray) -> None:
        self.add({f"observations{path}": frame}, "A frame")

    def flush(self) -> None:
        for name, parts in self.pending.items():
            steps = np.concatenate(parts)
            if name not in self.columns:
                self.columns[name] = _new_column(self.file, name, steps)
            column = self.columns[name]
            column.resize(len(column) + len(steps), axis=0)
            column[-len(steps) :] = steps
        self.pending.clear()
        self.size = 0


def _arrays(episode: Episode, provenance: Provenance, where: str) -> dict[str, np.ndarray]:
    """Return the rows that an episode adds to each of the store's datasets, apart from footage."""
    if (episode.rewards is not None) != provenance.has_rewards:
        raise UserError(f"Either every episode has rewards or none. {where} differs.")
    if provenance.rewards_clipped and (largest := np.abs(episode.rewards).max()) > 1:
        advice = "so its rewards are not clipped. On import, pass --rewards raw."
        raise UserError(f"{where} has a reward of {largest:g}, {advice}")
    arrays = dict(leaves(episode.frames, "frames" if provenance.game else "observations"))
    arrays |= {"actions": episode.actions, "rewards": episode.rewards}
    arrays["propensities"] = episode.propensities
    if episode.final is not None:
        arrays |= {name: final[None] for name, final in leaves(episode.final, "finals")}
    return {name: rows for name, rows in arrays.items() if isinstance(rows, np.ndarray)}


def save_episodes(
    path: Path,
    episodes: Iterable[Episode],
    provenance: Provenance,
    label: str = "Writing",
    expected_steps: int | None = None,
    same_as: Store | None = None,
) -> Store:
    """Validate the episodes and write them as a store. A failure leaves no partial file.

    `same_as` is a store at `path` that may be replaced only by the same episodes.
    """
    digest, game, steps = hashlib.sha256(), provenance.game, 0
    ends, terminated, origins, has_final = [], [], [], []
    with _new_hdf5(path) as (file, sink), Progress(label, expected_steps, "steps") as progress:
        columns = _Columns(file)
        for number, unchecked in enumerate(episodes):
            where = f"Episode {number}"
            episode = checked(unchecked, game or provenance.spaces, where)
            steps += len(episode)
            if steps > MAX_STEPS:
                raise UserError(f"A store holds at most {MAX_STEPS:,} steps.")
            arrays = _arrays(episode, provenance, where)
            if number and ("propensities" in arrays) != ("propensities" in columns.types):
                raise UserError(f"Every episode has propensities, or none. {where} differs.")
            columns.add(arrays, where)
            hash_episode(digest, episode, columns.add_frame)
            sink.check()
            ends.append(steps)
            terminated.append(episode.terminated)
            origins.append(episode.origin)
            has_final.append(episode.final is not None)
            progress.advance(len(episode))
        if not ends:
            raise UserError(f"There is no whole episode to write to {path}.")
        if same_as is not None and same_as.fingerprint != digest.hexdigest():
            raise UserError(
                f"{path} holds other episodes than its source gives now. Choose another --out, "
                "or pass --overwrite."
            )
        columns.flush()
        file["episode_ends"] = np.array(ends, np.int64)
        file["terminated"] = np.array(terminated, bool)
        file["origins"] = np.array(origins, np.float64)
        if any(has_final):
            file["has_final"] = np.array(has_final)
        for name, value in provenance.model_dump(mode="json").items():
            file.attrs[name] = json.dumps(value) if name in JSON_ATTRIBUTES else value
        file.attrs["differences"] = json.dumps(provenance.differences())
        file.attrs["num_actions"] = provenance.spaces.action.size
        file.attrs["fingerprint"] = digest.hexdigest()
        file.attrs["format_version"] = ATARI_VERSION if game else FORMAT_VERSION
        file.flush()
        sink.check()
        file.attrs["seal"] = seal(file)
    return Store(path)
