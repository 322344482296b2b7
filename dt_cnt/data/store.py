"""Reading a store: dt-cnt's HDF5 file of whole episodes. docs/data.md describes the format."""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import ValidationError

from dt_cnt.data.atari.games import NUM_ACTIONS
from dt_cnt.data.cameras import Footage
from dt_cnt.data.episode import REWARD, Episode, check_length, check_steps
from dt_cnt.data.provenance import AtariProvenance, GymProvenance
from dt_cnt.data.spaces import Nest, leaves, mapped
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress
from dt_cnt.upgrade import check_version, upgraded

ATARI_VERSION = 1  # the format version of Atari stores, whose layout has never changed
MAX_STEPS = 100_000_000  # twice a whole run of DQN replay
BLOCK_BYTES = 8 << 20
JSON_ATTRIBUTES = ("protocol", "origin", "notes", "spaces", "env", "references", "columns")


def hash_episode(
    digest: Any, episode: Episode, on_frame: Callable[[str, np.ndarray], None] = lambda *_: None
) -> None:
    """Add an episode to a fingerprint, which ignores the file's layout, name and origin.

    `on_frame` gets each frame of any `Footage`, with its path, so that it is decoded only once.
    """
    digest.update(np.array([len(episode), episode.terminated], "<i8").data)
    for path, steps in leaves(episode.frames):
        if isinstance(steps, Footage):
            for frame in steps.frames():
                digest.update(np.ascontiguousarray(frame).data)
                on_frame(path, frame)
        else:
            digest.update(np.ascontiguousarray(steps).data)
    continuous = episode.actions.dtype.kind == "f"
    digest.update(episode.actions.astype("<f8" if continuous else "<i4").data)
    for steps in episode.rewards, episode.propensities:
        if steps is not None:
            digest.update(steps.astype("<f4").data)


def seal(file: h5py.File) -> str:
    """Hash the datasets' compressed bytes. This detects an edit far faster than a fingerprint."""
    digest = hashlib.sha256(str(file.attrs["fingerprint"]).encode())

    def add(name: str, column: Any) -> None:
        if isinstance(column, h5py.Dataset):
            digest.update(f"{name} {column.dtype} {column.shape} {column.chunks}".encode())
            if column.chunks is None:
                digest.update(np.asarray(column[()]).tobytes())
                return
            offsets: list[tuple[int, ...]] = []
            column.id.chunk_iter(lambda chunk: offsets.append(chunk.chunk_offset))
            for offset in offsets:
                digest.update(column.id.read_direct_chunk(offset)[1])

    file.visititems(add)
    return digest.hexdigest()


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open an HDF5 file for reading. Errors that a damaged file causes become a UserError."""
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
    """Return a dataset, after checking that its dtype.kind is in `kinds` and its data is there."""
    column = file.get(name) if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(column, h5py.Dataset) or column.external or column.shape is None:
        raise UserError(f"{file.filename} has no dataset {name!r}.")
    if column.dtype.kind not in kinds:
        raise UserError(f"{file.filename}: {name!r} should not have type {column.dtype}.")
    # An HDF5 header can claim any shape; what was never written reads as zeros.
    if column.chunks:
        chunks = math.prod(-(-n // c) for n, c in zip(column.shape, column.chunks, strict=True))
        written = column.id.get_num_chunks() >= chunks
    else:
        written = column.id.get_storage_size() >= column.nbytes
    if not written or max(column.shape, default=0) > MAX_STEPS:
        reason = f"is over the limit of {MAX_STEPS:,} steps" if written else "is not in the file"
        raise UserError(f"{file.filename}: {name!r} claims shape {column.shape}, which {reason}.")
    return column


class Store:
    """A sequence of E episodes with N steps in all. Observations are read only on demand.

    `actions`, `rewards` and `propensities` have a row for each step. `episode_starts`,
    `episode_ends`, `lengths`, `returns`, `terminated`, `origins` and `has_final` have a row for
    each episode. `rewards`, `returns` and `propensities` are None if the data lacks them.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        with open_hdf5(self.path) as file:
            self._read_attributes(file)
            self._read_steps(file)
            self._read_episodes(file)

    def _read_steps(self, file: h5py.File) -> None:
        self._observations_key = "frames" if self.game else "observations"
        self.rewards: Any = None
        if self.has_rewards:
            rewards = self._column(file, "rewards", "f", None)
            self.rewards = np.asarray(rewards, np.float32 if self.game else np.float64)
        steps = len(self.rewards if self.has_rewards else dataset(file, "actions", "biuf"))
        for path, space in leaves(self.spaces.observation.nest, self._observations_key):
            column = dataset(file, path, "u" if space.kind == "image" else "biuf")
            wrong_type = space.kind == "image" and column.dtype != np.uint8
            if wrong_type or column.shape != (steps, *space.shape):
                raise self._damaged(f"its {path} are {column.dtype} {column.shape}")
        integers = self.spaces.action.n and not self.spaces.action.values
        actions = dataset(file, "actions", "iu" if integers else "biuf")
        if actions.shape != (steps, *self.spaces.action.shape):
            raise self._damaged(f"'actions' has shape {actions.shape}, for {steps:,} rewards")
        self.steps = steps
        self.propensities: np.ndarray | None = None
        if "propensities" in file:
            self.propensities = self._column(file, "propensities", "f", steps)

    def _read_episodes(self, file: h5py.File) -> None:
        self.episode_ends = self._column(file, "episode_ends", "iu", None).astype(np.int64)
        self.terminated = self._column(file, "terminated", "biu", len(self)).astype(bool)
        self.origins, self.has_final = np.full(len(self), np.nan), np.zeros(len(self), bool)
        if "origins" in file:
            self.origins = self._column(file, "origins", "f", len(self))
        if "has_final" in file:
            self.has_final = self._column(file, "has_final", "b", len(self))
        self.lengths = np.diff(self.episode_ends, prepend=0)
        if not len(self) or self.lengths.min() < 1 or self.episode_ends[-1] != self.steps:
            raise self._damaged(f"its episode_ends do not rise to its {self.steps:,} steps")
        check_length(self.lengths.max(), self.path)
        self.episode_starts = self.episode_ends - self.lengths
        spans = zip(self.episode_starts, self.episode_ends, strict=True)
        sums = (self.rewards[start:end].sum(dtype=np.float64) for start, end in spans)
        self.returns: Any = np.fromiter(sums, float) if self.has_rewards else None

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
            finals = mapped(lambda path: dataset(file, path, "biuf")[:], space.paths("finals"))
        if any(len(part) != self.has_final.sum() for _, part in leaves(finals)):
            raise self._damaged("its finals are not one for each episode that has one")
        return space.checked(finals, f"The final observations of {self.path}")

    @cached_property
    def fingerprint(self) -> str:
        """The episodes' hash. It is recomputed only if the seal shows that the file was edited."""
        with open_hdf5(self.path) as file:
            untouched = "seal" in file.attrs and file.attrs["seal"] == seal(file)
        return self.written_fingerprint if untouched else self.read_fingerprint()

    def read_fingerprint(self) -> str:
        digest = hashlib.sha256()
        with Progress("Reading", self.steps, "steps") as progress:
            for episode in self:
                hash_episode(digest, episode)
                progress.advance(len(episode))
        return digest.hexdigest()

    def _damaged(self, how: str) -> UserError:
        return UserError(f"The store {self.path} is damaged: {how}.")

    def _read_attributes(self, file: h5py.File) -> None:
        attrs = {k: v.item() if isinstance(v, np.generic) else v for k, v in file.attrs.items()}
        if "format_version" not in attrs:
            raise UserError(f"{self.path} is not a dt-cnt store. `import` converts other formats.")
        version = check_version(self.path, attrs["format_version"])
        try:
            attrs |= {name: json.loads(attrs[name]) for name in JSON_ATTRIBUTES if name in attrs}
            upgraded("store", attrs, version, self.path)
            kind = AtariProvenance if version == ATARI_VERSION else GymProvenance
            fields = {name: attrs[name] for name in kind.model_fields if name in attrs}
            provenance = kind(**fields)
            self.written_fingerprint = str(attrs["fingerprint"])
            self.num_actions = attrs["num_actions"]
        except ValidationError as error:
            first = error.errors()[0]
            raise self._damaged(f"attribute {first['loc'][0]!r}: {first['msg']}") from None
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise self._damaged(f"an attribute is missing or unreadable ({error})") from None
        self.provenance: Any = provenance
        self.source, self.spaces = provenance.source, provenance.spaces
        self.game, self.protocol = provenance.game, provenance.protocol  # game is "" outside Atari
        self.has_rewards, self.rewards_clipped = provenance.has_rewards, provenance.rewards_clipped
        self.shuffled = provenance.shuffled

    def _column(self, file: h5py.File, name: str, kinds: str, length: int | None) -> Any:
        column = dataset(file, name, kinds)
        if column.ndim != 1 or length not in (None, len(column)):
            raise self._damaged(f"{name!r} has shape {column.shape}, not ({length or 'episodes'},)")
        return column[:]

    def check_values(self) -> None:
        if not self.game:
            self.spaces.action.checked(self.actions, f"The actions of {self.path}")
            if self.has_rewards:
                REWARD.checked(self.rewards, f"The rewards of {self.path}")
            return
        check_steps(self.actions, self.rewards, self.game, self.path)
        if self.num_actions != (expected := NUM_ACTIONS[self.game]):
            raise self._damaged(f"it claims {self.num_actions} actions; {self.game} has {expected}")

    def __len__(self) -> int:
        return len(self.episode_ends)

    def episodes(self, indices: Iterable[int], images: bool = True) -> Iterator[Episode]:
        """Read these episodes. Without `images`, each image observation is an empty array."""
        final_rows = self.has_final.cumsum() - 1
        with open_hdf5(self.path) as file:
            paths = self.spaces.observation.paths(self._observations_key)
            columns = mapped(
                lambda path, space: file[path] if images or space.kind != "image" else np.zeros(0),
                paths,
                self.spaces.observation.nest,
            )
            for i in indices:
                rows = slice(self.episode_starts[i], self.episode_ends[i])
                final = None
                if self.has_final[i]:
                    final = mapped(itemgetter(final_rows[i]), self.finals)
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
        """Return a view of a one-episode store, in which a second episode starts at step `at`."""
        view = copy.copy(self)
        view.episode_starts, view.episode_ends = np.array([0, at]), np.array([at, self.steps])
        view.lengths, view.origins = view.episode_ends - view.episode_starts, self.origins.repeat(2)
        view.terminated = np.append(False, self.terminated)
        view.has_final = np.append(False, self.has_final)
        view.returns = np.add.reduceat(self.rewards, [0, at]) if self.has_rewards else None
        return view

    def __getitem__(self, index: int) -> Episode:
        [episode] = self.episodes([index])
        return episode

    def observations(self, path: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the observations at `rows`, in blocks. `path` picks an entry of a Dict."""
        edges = [0, *((np.diff(rows) != 1).nonzero()[0] + 1), len(rows)]
        with open_hdf5(self.path) as file:
            column = file[self._observations_key + path]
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
            unit = "clipped " if self.rewards_clipped else ""
            scores = f"mean {unit}return {self.returns.mean():,.1f}, best {self.returns.max():,g}"
        size = f"{self.steps:,} steps in {len(self):,} episodes"
        return f"{self.provenance.title}, {size}, {scores}"


def open_store(path: str | Path) -> Store:
    """Open a store: a sequence of `Episode`s, with `game`, `returns`, `lengths` and more."""
    store = Store(path)
    store.check_values()
    return store
