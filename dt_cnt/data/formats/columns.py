"""The form that readers of named columns share: arrays with a row for each step, read lazily."""

import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dt_cnt.data.formats.npy import GZIP_ERRORS
from dt_cnt.data.store import dataset, open_hdf5
from dt_cnt.errors import UserError
from dt_cnt.runtime import limits

BLOCK_VALUES = 1 << 22  # read at a time
KINDS = {"O": "text", "M": "dates", "m": "times", "b": "true or false", "f": "numbers"}


class Columns:
    """Columns by name. Each has a shape and a dtype, and slicing it gives a NumPy array."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Any]) -> None:
        self.names, self.read = list(dict.fromkeys(names)), cache(read)

    def __getitem__(self, name: str) -> Any:
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)


class Concatenated:
    """A lazy concatenation of one array for each episode, in the widest of their dtypes."""

    def __init__(self, parts: Sequence[Any], what: str, lengths: Sequence[int]) -> None:
        if not parts or [x.shape for x in parts] != [(n, *parts[0].shape[1:]) for n in lengths]:
            raise UserError(f"{what} should have a row for each step, of one shape throughout.")
        self.parts, self.starts = parts, np.cumsum([0, *lengths])
        self.shape = int(self.starts[-1]), *parts[0].shape[1:]
        self.dtype = np.result_type(*{part.dtype for part in parts})

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        first, last = np.searchsorted(self.starts[1:-1], [start, stop - 1], "right")
        spans = zip(self.parts[first : last + 1], self.starts[first:], strict=False)
        pieces = [part[max(start - offset, 0) : stop - offset] for part, offset in spans]
        return np.concatenate(pieces, dtype=self.dtype)


class Layout(NamedTuple):
    """A format's conventions for the names of its columns."""

    declared: Mapping[str, str] = {}  # by role, a regex that replaces the role's standard names
    unknown: str = ""  # a regex for other columns that might be observations, and are asked about
    prefix: str = ""  # removed from an observation's name to make its key in a Dict
    nested: bool = False  # whether a slash in a name stands for a nested Dict
    synonyms: Mapping[Any, str] = {}  # maps a key of the environment's Dict to the data's key


class Recording(NamedTuple):
    """The columns of an open file, and what its format tells us about them."""

    where: object  # names the file in messages
    columns: Columns
    layout: Layout
    tabular: bool = False  # a spreadsheet, in which an integer observation is not a category
    lengths: Any = None  # the episodes' lengths, if the format stores episodes separately
    unfinished: bool = False  # whether rows may follow the last of those episodes
    flags_cut: bool = False  # whether an end marker inside an episode starts a new one
    row_numbers: np.ndarray | None = None  # as the user sees them, since empty rows are skipped
    # For a table: returns a column as it was typed, as (each row's index, the distinct texts).
    spelling: Callable[[str], tuple[np.ndarray, list[str]]] | None = None
    notices: Sequence[str] = ()
    partitions: Sequence[str] = ()  # the columns by which Parquet files were split into folders
    cameras: Sequence[str] = ()  # the columns that are a `camera_files.Camera`
    tasks: Mapping[int, str] = {}  # LeRobot's description of each `task_index`

    def error(self, text: str, end: str = ".") -> UserError:
        return UserError(f"In {self.where}, {text}{end}")

    def listing(self) -> str:
        """Return the columns' names with their types, for a message."""
        kinds = dict.fromkeys(self.columns, "unreadable")
        for name in kinds:
            with suppress(UserError):
                if name in self.cameras:
                    kinds[name] = "a camera"
                    continue
                shape, kind = self.columns[name].shape[1:], self.columns[name].dtype.kind
                kinds[name] = f"{'x'.join(map(str, shape))} {KINDS.get(kind, 'integers')}".strip()
        return ", ".join(f"{name} ({kind})" for name, kind in kinds.items()) or "no column"


def by_number(name: object) -> str:
    """Return a key that sorts `part-2` before `part-10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(name))


def side_by_side(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.hstack([x.reshape(len(x), -1) for x in parts])


def blocks(column: Any, stop: int) -> Iterator[slice]:
    size = BLOCK_VALUES // max(math.prod(column.shape[1:]), 1) + 1
    return (slice(start, min(start + size, stop)) for start in range(0, stop, size))


def datasets_in(group: h5py.Group) -> list[str]:
    names: list[str] = []
    group.visititems(lambda name, x: names.append(name) if isinstance(x, h5py.Dataset) else None)
    return names


def _from_npz(arrays: Any, path: Path, name: str) -> np.ndarray:
    try:
        array = np.asarray(arrays[name])
    except (zipfile.BadZipFile, KeyError, ValueError, NotImplementedError, *GZIP_ERRORS) as error:
        how = "is pickled, and is not loaded" if "pickle" in str(error) else "is damaged"
        raise UserError(f"In {path}, {name!r} {how}: {error}.") from None
    return array.astype(object) if array.dtype.kind == "U" else array


@contextmanager
def open_arrays(path: Path) -> Iterator[Columns]:
    """Yield the arrays of an HDF5 or .npz file, named by their paths, as in `observations/goal`."""
    if path.suffix.lower() != ".npz":
        with open_hdf5(path) as file:
            yield Columns(datasets_in(file), partial(dataset, file, kinds="biuf"))
        return
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise UserError(f"{path} is damaged, or not an .npz file: {error}.") from None
    if size > limits.memory() / 2:
        raise UserError(f"{path} unpacks to {size / 1e9:.0f} GB. Save it as HDF5.")
    with np.load(path, allow_pickle=False) as arrays:
        yield Columns(arrays, partial(_from_npz, arrays, path))
