"""Where a run's observations are kept: in memory, on its device, or in the store's file."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.atari.chunks import FrameFile
from dt_cnt.data.atari.lines import LineTable
from dt_cnt.data.spaces import Nest, Space, Spaces, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.data.units import as_tensor
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress, say
from dt_cnt.runtime import limits

WORST_FRAME_BYTES = 8000  # in memory, if no line of any frame recurs
MEMORY_PER_STORED_BYTE = 20  # above what the table of lines takes for each byte of a store


class Observations:
    """Those of the store's `rows`, numbered from 0. One more, of zeros, follows them.

    Atari's frames are held once, unstacked and compressed. They stay in the file with `on_disk`,
    which is the default when they might take over half of the memory.
    """

    def __init__(
        self, store: Store, spaces: Spaces, rows: np.ndarray, on_disk: bool | None
    ) -> None:
        self.columns: Nest
        self._store, self._rows, space = store, rows, spaces.observation
        with Progress("Loading", len(rows) * len([*leaves(space.nest)]), "steps") as progress:
            if spaces.stack > 1:
                self.columns = self._frames(on_disk, progress)
                return
            sizes = (
                math.prod(s.shape) * (1 if s.kind == "image" else 4) for _, s in leaves(space.nest)
            )
            self._require_room(len(rows) * sum(sizes), "Use fewer --transitions")
            self.columns = mapped(
                lambda path, part: self._column(path, part, progress), space.paths(), space.nest
            )

    def _takes(self, size: float) -> str:
        return f"The observations of {self._store.path} may take {size / 1e9:.0f} GB"

    def _require_room(self, size: float, advice: str) -> None:
        if size > limits.memory():
            raise UserError(f"{self._takes(size)}, more than this run's memory. {advice}.")

    def _blocks(self, path: str, progress: Progress) -> Iterator[np.ndarray]:
        for steps in self._store.observations(path, self._rows):
            yield steps
            progress.advance(len(steps))

    def _frames(self, on_disk: bool | None, progress: Progress) -> FrameFile | LineTable:
        store, count = self._store, len(self._rows)
        stored = store.path.stat().st_size / len(store.actions)
        size = count * min(WORST_FRAME_BYTES, stored * MEMORY_PER_STORED_BYTE)
        if on_disk is None and (on_disk := size > limits.memory() / 2):
            say(f"{self._takes(size)}, so they are read from disk.")
        if on_disk:
            return FrameFile(store, self._rows)
        self._require_room(size, "Leave them on disk")
        return LineTable(self._blocks("", progress), count)

    def _column(self, path: str, space: Space, progress: Progress) -> Tensor:
        column = as_tensor(space, np.zeros((0, *space.shape)))
        column, done = column.new_zeros(len(self._rows) + 1, *column.shape[1:]), 0
        for steps in self._blocks(path, progress):
            checked = space.checked(steps, f"The observations{path} of {self._store.path}")
            column[done : done + len(steps)] = as_tensor(space, checked)
            done += len(steps)
        return column

    def move(self, device: torch.device) -> bool:
        """Go to the device, if that takes under half of its memory."""
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
        if isinstance(self.columns, FrameFile):
            return False
        if fits := sum(column.nbytes for _, column in leaves(self.columns)) < free / 2:
            self.columns = mapped(lambda column: column.to(device), self.columns)
        return fits

    def __getitem__(self, rows: Tensor) -> Nest:
        """Return those at rows of any shape."""
        return mapped(lambda column: column[rows.flatten()].unflatten(0, rows.shape), self.columns)
