"""Reading a gzipped .npy array a few rows at a time, without loading all of it."""

import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from isal import igzip, isal_zlib
from numpy.lib import format as npy

from dt_cnt.errors import UserError

GZIP_ERRORS: Any = (EOFError, OSError, zlib.error, isal_zlib.error)  # isal mistypes its own
MAX_ROWS = 50_000_000  # the published checkpoints have 1,000,000
MAX_INFLATION = 1032  # deflate cannot compress by more
_BLOCK = 4 << 20


class GzippedArray:
    def __init__(self, file: Any, row_shape: tuple[int, ...] | None, kinds: str) -> None:
        """Read the header of an open gzip file. `row_shape` None means a single number."""
        self.path, self._file = Path(file.name), file
        with self._reporting_damage():
            short = npy.read_magic(self._file) == (1, 0)
            read = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
            shape, fortran, self.dtype = read(self._file)
        self.row_shape = row_shape or ()
        given = shape if row_shape is None else shape[1:]
        fits = given in (self.row_shape, (*self.row_shape, 1))
        if not fits or self.dtype.kind not in kinds or (fortran and row_shape):
            expected = "one number" if row_shape is None else f"rows of shape {row_shape}"
            raise UserError(f"{self.path} holds {self.dtype} {shape}; expected {expected}.")
        self.rows = shape[0] if shape else 1
        self._start = self._file.tell()
        self._row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        self._size = self._start + self.rows * self._row_bytes
        if not 0 <= self.rows <= MAX_ROWS or self._size > MAX_INFLATION * self.path.stat().st_size:
            raise UserError(
                f"{self.path} is damaged: its header claims {self.rows:,} rows, more than the "
                f"file can hold or than the limit of {MAX_ROWS:,}."
            )

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (*GZIP_ERRORS, ValueError, TokenError) as error:
            empty = not self.path.stat().st_size
            how = "empty" if empty else f"truncated, damaged, or not a gzipped array ({error})"
            raise UserError(f"{self.path} is {how}. Copy it again.") from None

    def read(self, first: int, count: int) -> np.ndarray:
        """Return `count` rows from `first`. Seeking backwards decompresses from the start again."""
        with self._reporting_damage():
            self._skip_to(self._start + first * self._row_bytes)
            data = self._file.read(count * self._row_bytes)
            if len(data) < count * self._row_bytes:
                raise EOFError("it ends before its last row")
        return np.frombuffer(data, self.dtype).reshape(count, *self.row_shape)

    def _skip_to(self, offset: int) -> None:
        if offset < self._file.tell():
            self._file.seek(0)
        while gap := offset - self._file.tell():
            if not self._file.read(min(gap, _BLOCK)):
                raise EOFError("it ends before its last row")

    def finish(self) -> None:
        """Read to the end, where gzip checks its CRC."""
        with self._reporting_damage():
            self._skip_to(self._size)
            self._file.read(1)

    def check_whole(self) -> None:
        """Refuse a truncated file, even if the rows wanted from it come before the cut."""
        with self.path.open("rb") as raw:
            raw.seek(-4, 2)
            [size] = struct.unpack("<I", raw.read(4))  # gzip ends with the length, modulo 2**32
        if size != self._size % 2**32:  # truncated, or else made of several gzip members
            self.finish()


def read_array(path: Path, row_shape: tuple[int, ...] | None, kinds: str) -> np.ndarray:
    """Read all of a small array, and check the file's CRC."""
    with igzip.open(path, "rb") as file:
        array = GzippedArray(file, row_shape, kinds)
        rows = array.read(0, array.rows)
        array.finish()
    return rows
