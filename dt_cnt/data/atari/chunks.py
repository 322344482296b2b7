"""Reading scattered frames from a store's file, for data that is larger than memory."""

import h5py
import numpy as np
import torch
from isal import isal_zlib

from dt_cnt.data.atari.emulation import FRAME_SHAPE
from dt_cnt.data.formats.npy import GZIP_ERRORS
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError

FRAME_BYTES = FRAME_SHAPE[0] * FRAME_SHAPE[1]


class FrameFile:
    """Indexes the store's `rows` from 0, like a tensor. One black frame follows the last row."""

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

    def __getitem__(self, steps: torch.Tensor) -> torch.Tensor:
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
