"""Reading the store: one HDF5 file of whole episodes. docs/data.md gives the format."""

import copy
import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import ValidationError

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.atari.games import NUM_ACTIONS
from dt_cnt.data.episode import REWARD, Episode, check_length, check_steps
from dt_cnt.data.provenance import GymProvenance, Provenance
from dt_cnt.data.spaces import Nest, leaves, mapped
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress
from dt_cnt.upgrade import check_version, upgraded

ATARI_VERSION = 1  # that of an Atari store, which no later version has changed
MAX_STEPS = 100_000_000  # twice a whole run of DQN replay
BLOCK_BYTES = 8 << 20
MAX_NESTING = 8  # of Dict observations
JSON_ATTRIBUTES = ("protocol", "origin", "notes", "spaces", "env", "references", "columns")


class Fingerprint:
    """SHA-256 of the episodes' content, whatever the file's layout, name or origin."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    @classmethod
    def of(cls, episode: Episode) -> str:
        fingerprint = cls()
        fingerprint.add(episode)
        return str(fingerprint)

    def add(self, episode: Episode) -> None:
        self._hash.update(np.array([len(episode), episode.terminated], "<i8").data)
        for _, steps in leaves(episode.frames):
            self._hash.update(np.ascontiguousarray(steps).data)
        real = episode.actions.dtype.kind == "f"
        self._hash.update(episode.actions.astype("<f8" if real else "<i4").data)
        for steps in episode.rewards, episode.propensities:
            if steps is not None:
                self._hash.update(steps.astype("<f4").data)

    def __str__(self) -> str:
        return self._hash.hexdigest()


def seal(file: h5py.File) -> str:
    """Hash the datasets as they are stored, which is far quicker than inflating them."""
    digest = hashlib.sha256(str(file.attrs["fingerprint"]).encode())

    def add(name: str, column: Any) -> None:
        if isinstance(column, h5py.Dataset):
            digest.update(f"{name} {column.dtype} {column.shape} {column.chunks}".encode())
            if column.chunks is None:
                digest.update(np.asarray(column[()]).tobytes())
                return
            corners: list[tuple[int, ...]] = []
            column.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
            for corner in corners:
                digest.update(column.id.read_direct_chunk(corner)[1])

    file.visititems(add)
    return digest.hexdigest()


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file for reading, and name it in any error that damage causes."""
    if not path.is_file():
        raise UserError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except BlockingIOError:
        raise UserError(f"Another program has {path} open for writing. Close it there.") from None
    except (OSError, KeyError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or not an HDF5 file: {error}.") from None


def dataset(file: h5py.File, name: str, kinds: str) -> h5py.Dataset:
    """Return a dataset of one of numpy's `kinds`, once its size is known to be real."""
    found = file.get(name) if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(found, h5py.Dataset) or found.external or found.shape is None:
        raise UserError(f"{file.filename} has no dataset {name!r}.")
    if found.dtype.kind not in kinds:
        raise UserError(f"{file.filename}: {name!r} should not have type {found.dtype}.")
    # An HDF5 header can claim any shape; what was never written reads as zeros.
    if found.chunks:
        chunks = math.prod(-(-n // c) for n, c in zip(found.shape, found.chunks, strict=True))
        written = found.id.get_num_chunks() >= chunks
    else:
        written = found.id.get_storage_size() >= found.nbytes
    if not written or max(found.shape, default=0) > MAX_STEPS:
        reason = f"is over the limit of {MAX_STEPS:,} steps" if written else "is not in the file"
        raise UserError(f"{file.filename}: {name!r} claims shape {found.shape}, which {reason}.")
    return found


def nested(file: h5py.File, name: str, kinds: str = "biuf", depth: int = 0) -> Nest:
    """Return a dataset, or for a group the dict of what it holds."""
    linked = isinstance(file.get(name, getlink=True), h5py.HardLink)
    if linked and isinstance(file[name], h5py.Group) and depth < MAX_NESTING:
        return {key: nested(file, f"{name}/{key}", kinds, depth + 1) for key in file[name]}
    return dataset(file, name, kinds)


class Store:
    """A sequence of episodes. Its frames are read on demand."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        with open_hdf5(self.path) as file:
            self._read_attributes(file)
            self._name = "frames" if self.game else "observations"
            self.episode_ends = self._column(file, "episode_ends", "iu", None)[:].astype(np.int64)
            self.rewards: Any = None  # as are `returns`, if the data has none
            if self.has_rewards:
                rewards = self._column(file, "rewards", "f", None)
                self.rewards = np.asarray(rewards[:], np.float32 if self.game else np.float64)
            self.steps = steps = len(
                self.rewards if self.has_rewards else dataset(file, "actions", "biuf")
            )
            for path, space in leaves(self.spaces.observation.nest, self._name):
                found = dataset(file, path, "u" if space.kind == "image" else "biuf")
                wide = space.kind == "image" and found.dtype != np.uint8
                if wide or found.shape != (steps, *space.shape):
                    raise self._damaged(f"its {path} are {found.dtype} {found.shape}")
            whole = self.spaces.action.n and not self.spaces.action.values
            actions = dataset(file, "actions", "iu" if whole else "biuf")
            if actions.shape != (steps, *self.spaces.action.shape):
                raise self._damaged(f"'actions' has shape {actions.shape}, for {steps:,} rewards")
            self.terminated = self._column(file, "terminated", "biu", len(self))[:].astype(bool)
            self.origins = np.full(len(self), np.nan)
            if "origins" in file:
                self.origins = self._column(file, "origins", "f", len(self))[:]
            self.lengths = np.diff(self.episode_ends, prepend=0)
            if not len(self) or self.lengths.min() < 1 or self.episode_ends[-1] != steps:
                raise self._damaged(f"its episode_ends do not rise to its {steps:,} steps")
            check_length(self.lengths.max(), self.path)
            self.episode_starts = self.episode_ends - self.lengths
            spans = zip(self.episode_starts, self.episode_ends, strict=True)
            sums = (self.rewards[a:b].sum(dtype=np.float64) for a, b in spans)
            self.returns: Any = np.fromiter(sums, float) if self.has_rewards else None
            self.propensities: np.ndarray | None = None
            if "propensities" in file:
                self.propensities = self._column(file, "propensities", "f", steps)[:]
            self.has_final = np.zeros(len(self), bool)
            if "has_final" in file:
                self.has_final = self._column(file, "has_final", "b", len(self))[:]

    @cached_property
    def actions(self) -> np.ndarray:
        with open_hdf5(self.path) as file:
            return np.asarray(file["actions"][:])

    @cached_property
    def finals(self) -> Nest:
        """The final observations (F, ...) of the episodes that have one, or None."""
        if not self.has_final.any():
            return None
        with open_hdf5(self.path) as file:
            space = self.spaces.observation
            found = mapped(lambda path: dataset(file, path, "biuf")[:], space.paths("finals"))
        if any(len(part) != self.has_final.sum() for _, part in leaves(found)):
            raise self._damaged("its finals are not one for each episode that has one")
        return space.checked(found, f"The final observations of {self.path}")

    @cached_property
    def fingerprint(self) -> str:
        """That of the episodes as they are now. If the file has not been edited, it is at hand."""
        with open_hdf5(self.path) as file:
            untouched = "seal" in file.attrs and file.attrs["seal"] == seal(file)
        return self.written_fingerprint if untouched else self.read_fingerprint()

    def read_fingerprint(self) -> str:
        fingerprint = Fingerprint()
        with Progress("Reading", self.steps, "steps") as progress:
            for episode in self:
                fingerprint.add(episode)
                progress.advance(len(episode))
        return str(fingerprint)

    def _damaged(self, how: str) -> UserError:
        return UserError(f"The store {self.path} is damaged: {how}.")

    def _read_attributes(self, file: h5py.File) -> None:
        found = {k: v.item() if isinstance(v, np.generic) else v for k, v in file.attrs.items()}
        if "format_version" not in found:
            raise UserError(f"{self.path} is not a dt-cnt store. `import` converts other formats.")
        version = check_version(self.path, found["format_version"])
        try:
            found |= {name: json.loads(found[name]) for name in JSON_ATTRIBUTES if name in found}
            upgraded("store", found, version, self.path)
            kind = Provenance if version == ATARI_VERSION else GymProvenance
            self.provenance: Any = kind(**{k: found[k] for k in kind.model_fields if k in found})
            self.written_fingerprint = str(found["fingerprint"])
            self.num_actions = found["num_actions"]
        except ValidationError as error:
            first = error.errors()[0]
            raise self._damaged(f"attribute {first['loc'][0]!r}: {first['msg']}") from None
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise self._damaged(f"an attribute is missing or unreadable ({error})") from None
        self.source, self.spaces = self.provenance.source, self.provenance.spaces
        # Outside Atari, `game` is empty.
        self.game: str = getattr(self.provenance, "game", "")
        self.rewards_clipped: bool = getattr(self.provenance, "rewards_clipped", False)
        self.has_rewards: bool = getattr(self.provenance, "has_rewards", True)
        self.shuffled: bool = getattr(self.provenance, "shuffled", False)
        self.protocol: Emulation = getattr(self.provenance, "protocol", Emulation())

    def _column(self, file: h5py.File, name: str, kinds: str, length: int | None) -> h5py.Dataset:
        column = dataset(file, name, kinds)
        if column.ndim != 1 or length not in (None, len(column)):
            raise self._damaged(f"{name!r} has shape {column.shape}, not ({length or 'episodes'},)")
        return column

    def check_against_game(self) -> None:
        if not self.game:
            self.spaces.action.checked(self.actions, f"The actions of {self.path}")
            if self.has_rewards:
                REWARD.checked(self.rewards, f"The rewards of {self.path}")
            return
        check_steps(self.actions, self.rewards, self.game, self.path)
        if self.num_actions != NUM_ACTIONS[self.game]:
            raise self._damaged(
                f"it claims {self.num_actions} actions; {self.game} has {NUM_ACTIONS[self.game]}"
            )

    def __len__(self) -> int:
        return len(self.episode_ends)

    def episodes(self, indices: Iterable[int]) -> Iterator[Episode]:
        places = self.has_final.cumsum() - 1
        with open_hdf5(self.path) as file:
            columns = mapped(file.__getitem__, self.spaces.observation.paths(self._name))
            for i in indices:
                rows = slice(self.episode_starts[i], self.episode_ends[i])
                final = mapped(itemgetter(places[i]), self.finals) if self.has_final[i] else None
                yield Episode(
                    mapped(itemgetter(rows), columns),
                    self.actions[rows].copy(),
                    self.rewards[rows].copy() if self.has_rewards else None,
                    bool(self.terminated[i]),
                    float(self.origins[i]),
                    final,
                    None if self.propensities is None else self.propensities[rows].copy(),
                )

    def split(self, at: int) -> "Store":
        """Return a view of a store of one episode, in which a second starts at that step."""
        view = copy.copy(self)
        view.episode_starts, view.episode_ends = np.array([0, at]), np.array([at, self.steps])
        view.lengths, view.origins = view.episode_ends - view.episode_starts, self.origins.repeat(2)
        view.terminated, view.has_final = (
            np.append(False, x) for x in (self.terminated, self.has_final)
        )
        view.returns = np.add.reduceat(self.rewards, [0, at]) if self.has_rewards else None
        return view

    def __getitem__(self, index: int) -> Episode:
        [episode] = self.episodes([index])
        return episode

    def observations(self, path: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield those rows of the observations, or of the Dict's part at `path`, in blocks."""
        edges = [0, *((np.diff(rows) != 1).nonzero()[0] + 1), len(rows)]
        with open_hdf5(self.path) as file:
            column = file[self._name + path]
            size = max(BLOCK_BYTES * len(column) // column.nbytes, 1)
            for first, stop in pairwise(edges):
                end = rows[stop - 1] + 1
                for start in range(rows[first], end, size):
                    yield column[start : min(start + size, end)]

    def __iter__(self) -> Iterator[Episode]:
        return self.episodes(range(len(self)))

    def __repr__(self) -> str:
        scores = "no rewards"
        if self.has_rewards:
            unit = "clipped " if getattr(self.provenance, "rewards_clipped", False) else ""
            scores = f"mean {unit}return {self.returns.mean():,.1f}, best {self.returns.max():,g}"
        size = f"{self.steps:,} steps in {len(self):,} episodes"
        return f"{self.provenance.title}, {size}, {scores}"


def open_store(path: str | Path) -> Store:
    """Open a store: a sequence of `Episode`s, with `game`, `returns`, `lengths` and more."""
    store = Store(path)
    store.check_against_game()
    return store
