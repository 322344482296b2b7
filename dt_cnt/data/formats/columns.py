"""The named arrays of an HDF5 or .npz file. Each is read only when it is asked for."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dt_cnt.data.formats.npy import GZIP_ERRORS
from dt_cnt.data.spaces import Nest
from dt_cnt.data.store import nested, open_hdf5
from dt_cnt.engine import limits
from dt_cnt.errors import UserError

Columns = Mapping[str, Nest]


class _Lazy(Mapping[str, Nest]):
    def __init__(self, names: list[str]) -> None:
        self.names = dict.fromkeys(names)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class _Hdf5(_Lazy):
    def __init__(self, file: h5py.File) -> None:
        super().__init__(list(file))
        self.file = file

    def __getitem__(self, name: str) -> Nest:
        return nested(self.file, name)


class _Npz(_Lazy):
    """A Dict's parts are named as in `observations/goal`."""

    def __init__(self, arrays: Any, path: Path) -> None:
        super().__init__([name.partition("/")[0] for name in arrays])
        self.arrays, self.path = arrays, path
        self.read: dict[str, Nest] = {}

    def _nest(self, name: str) -> Nest:
        if name not in self.arrays:
            inner = (key[len(name) + 1 :] for key in self.arrays if key.startswith(f"{name}/"))
            keys = {key.partition("/")[0] for key in inner}
            if not keys:
                raise UserError(f"{self.path} has no {name!r}.")
            return {key: self._nest(f"{name}/{key}") for key in keys}
        try:
            return np.asarray(self.arrays[name])
        except (zipfile.BadZipFile, ValueError, NotImplementedError, *GZIP_ERRORS) as error:
            how = "is pickled, and is not loaded" if "pickle" in str(error) else "is damaged"
            raise UserError(f"In {self.path}, {name!r} {how}: {error}.") from None

    def __getitem__(self, name: str) -> Nest:
        if name not in self.read:
            self.read[name] = self._nest(name)
        return self.read[name]


@contextmanager
def opened(path: Path) -> Iterator[Columns]:
    if path.suffix.lower() != ".npz":
        with open_hdf5(path) as file:
            yield _Hdf5(file)
        return
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise UserError(f"{path} is damaged, or not an .npz file: {error}.") from None
    if size > limits.memory() / 2:
        raise UserError(f"{path} unpacks to {size / 1e9:.0f} GB. Save it as HDF5.")
    with np.load(path, allow_pickle=False) as arrays:
        yield _Npz(arrays, path)
