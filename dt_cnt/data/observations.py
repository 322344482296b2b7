"""A run's observations, which are held in memory, on the training device, or in the file."""

import math
import tempfile
from collections.abc import Iterator

import h5py
import numpy as np
import torch
from isal import isal_zlib
from torch import Tensor

from dt_cnt.data.atari.emulation import FRAME_SHAPE
from dt_cnt.data.atari.lines import LineTable
from dt_cnt.data.formats.npy import GZIP_ERRORS
from dt_cnt.data.spaces import Nest, Space, Spaces, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.data.units import as_tensor
from dt_cnt.errors import UserError
from dt_cnt.files import CACHE
from dt_cnt.progress import Progress, say
from dt_cnt.runtime import limits

FRAME_BYTES = math.prod(FRAME_SHAPE)
WORST_FRAME_BYTES = 8000  # in memory, if no line of any frame recurs
SMALL_IMAGE_BYTES = 1 << 26  # images that take less than this in all are always held in memory
MEMORY_PER_STORED_BYTE = 20  # an upper bound on a LineTable's size, per byte of the store's file


class FrameFile:
    """Reads Atari frames from the file. Like a tensor, it indexes `rows`, then one black frame."""

    def __init__(self, store: Store, rows: np.ndarray) -> None:
        self.path, self._rows = store.path, np.append(rows, -1)
        self._frames = frames = h5py.File(store.path, "r")["frames"]
        self._chunk = frames.chunks[0] if frames.chunks else 1
        # If gzip is the only filter, ISA-L inflates several times faster, and can stop half-way.
        filters = frames.id.get_create_plist().get_nfilters()
        only_gzip = frames.compression == "gzip" and filters == 1
        self._direct = only_gzip and frames.chunks[1:] == FRAME_SHAPE

    def _start_of_chunk(self, first: int, count: int) -> np.ndarray:
        if self._direct:
            unfiltered, data = self._frames.id.read_direct_chunk((first, 0, 0))
            if not unfiltered:
                data = isal_zlib.decompressobj().decompress(data, count * FRAME_BYTES)
                return np.frombuffer(data, np.uint8).reshape(count, *FRAME_SHAPE)
        return np.asarray(self._frames[first : first + count])

    def __getitem__(self, steps: Tensor) -> Tensor:
        rows = self._rows[steps.numpy()]
        frames = np.zeros((len(rows), *FRAME_SHAPE), np.uint8)
        chunks, offsets = np.divmod(rows, self._chunk)
        order = np.argsort(chunks, kind="stable")[(rows < 0).sum() :]
        for group in filter(len, np.split(order, np.diff(chunks[order]).nonzero()[0] + 1)):
            first, wanted = int(chunks[group[0]]) * self._chunk, offsets[group]
            try:
                frames[group] = self._start_of_chunk(first, int(wanted.max()) + 1)[wanted]
            except (*GZIP_ERRORS, ValueError, RuntimeError) as error:
                raise UserError(f"The store {self.path} is damaged: {error}.") from None
        return torch.from_numpy(frames)


class Observations:
    """The observations at the store's `rows`, indexed from 0. One row of zeros follows them.

    Atari frames are held unstacked and compressed. With `on_disk`, they and other images are read
    from disk, which is the default if they might take over half of the memory.
    """

    def __init__(
        self, store: Store, spaces: Spaces, rows: np.ndarray, on_disk: bool | None
    ) -> None:
        self.columns: Nest
        self._store, self._rows, space = store, rows, spaces.observation
        parts = [part for _, part in leaves(space.nest)]
        with Progress("Loading", len(rows) * len(parts), "steps") as progress:
            if spaces.stack > 1:
                self.columns = self._frames(on_disk, progress)
                return
            images = len(rows) * sum(x.size for x in parts if x.kind == "image")
            others = len(rows) * sum(4 * math.prod(x.shape) for x in parts if x.kind != "image")
            self._images_on_disk = images > SMALL_IMAGE_BYTES and self._stay_on_disk(
                on_disk, images
            )
            in_memory = others if self._images_on_disk else images + others
            self._require_room(in_memory, "Use fewer --transitions")
            self.columns = mapped(
                lambda path, part: self._column(path, part, progress), space.paths(), space.nest
            )

    def _size_message(self, size: float) -> str:
        return f"The observations of {self._store.path} may take {size / 1e9:.0f} GB"

    def _require_room(self, size: float, advice: str) -> None:
        if size > limits.memory():
            raise UserError(f"{self._size_message(size)}, more than this run's memory. {advice}.")

    def _stay_on_disk(self, on_disk: bool | None, size: float) -> bool:
        if on_disk is None and (on_disk := size > limits.memory() / 2):
            say(f"{self._size_message(size)}, so they are read from disk.")
        return bool(on_disk)

    def _blocks(self, path: str, progress: Progress) -> Iterator[np.ndarray]:
        for steps in self._store.observations(path, self._rows):
            yield steps
            progress.advance(len(steps))

    def _frames(self, on_disk: bool | None, progress: Progress) -> FrameFile | LineTable:
        store, count = self._store, len(self._rows)
        stored = store.path.stat().st_size / len(store.actions)
        size = count * min(WORST_FRAME_BYTES, stored * MEMORY_PER_STORED_BYTE)
        if self._stay_on_disk(on_disk, size):
            return FrameFile(store, self._rows)
        self._require_room(size, "Leave them on disk")
        return LineTable(self._blocks("", progress), count)

    def _column(self, path: str, space: Space, progress: Progress) -> Tensor:
        if space.kind == "image" and self._images_on_disk:
            return self._mapped_images(path, space, progress)
        column = as_tensor(space, np.zeros((0, *space.shape)))
        column, done = column.new_zeros(len(self._rows) + 1, *column.shape[1:]), 0
        for steps in self._blocks(path, progress):
            checked = space.checked(steps, f"The observations{path} of {self._store.path}")
            column[done : done + len(steps)] = as_tensor(space, checked)
            done += len(steps)
        return column

    def _mapped_images(self, path: str, space: Space, progress: Progress) -> Tensor:
        """Unpack images into a nameless file, of which the system keeps in memory what fits."""
        CACHE.mkdir(parents=True, exist_ok=True)  # the system's temporary folder may be in memory
        with tempfile.TemporaryFile(dir=CACHE) as file:
            for steps in self._blocks(path, progress):
                file.write(steps.data)
            file.write(bytes(space.size))
            file.flush()
            shape = len(self._rows) + 1, *space.shape
            return torch.from_numpy(np.memmap(file, np.uint8, shape=shape))

    def move(self, device: torch.device) -> bool:
        """Move to the device if they take under half of its free memory. Return whether they do."""
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
        if isinstance(self.columns, FrameFile):
            return False
        if fits := sum(column.nbytes for _, column in leaves(self.columns)) < free / 2:
            self.columns = mapped(lambda column: column.to(device), self.columns)
        return fits

    def __getitem__(self, rows: Tensor) -> Nest:
        """Return the observations at `rows`, which may have any shape."""
        return mapped(lambda column: column[rows.flatten()].unflatten(0, rows.shape), self.columns)
