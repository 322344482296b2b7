"""Holding Atari frames in memory at a few percent of their size.

Most pixel rows ("lines") recur across frames. Each distinct line is kept in one table, and a frame
is 84 indices into it. Decoding a frame then takes only lookups, which work on any device.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.atari.emulation import FRAME_SIZE

BLOCK = 2**15 // FRAME_SIZE  # frames per block, so that an int16 can number the block's lines
MAX_CACHED_LINES = 2**19  # 200 bytes each while loading. A line that was evicted is stored again


class _LineIndex(dict[bytes, int]):
    """Maps a line to its row in `table`, and appends the line to the table if it is new."""

    def __init__(self) -> None:
        self.table = bytearray()

    def __missing__(self, line: bytes) -> int:
        if len(self) >= MAX_CACHED_LINES:
            self.clear()
        self[line] = len(self.table) // FRAME_SIZE
        self.table += line
        return self[line]


class LineTable:
    def __init__(self, episodes: Iterable[np.ndarray], steps: int) -> None:
        """Compress `steps` frames, and add one black frame after them."""
        # Line y of frame t is lines[rows[bases[t] + numbers[t, y]]]. Each block has its own base.
        numbers = np.zeros((steps + 1, FRAME_SIZE), np.int16)
        bases = np.zeros(steps + 1, np.int64)
        known, done = _LineIndex(), 0
        rows = bytearray(np.int32(known[bytes(FRAME_SIZE)]).tobytes())
        for episode in episodes:
            for first in range(0, len(episode), BLOCK):
                frames = episode[first : first + BLOCK]
                used, numbers[done : done + len(frames)] = _number_lines(frames, known)
                bases[done : done + len(frames)] = len(rows) // used.itemsize
                rows += used.tobytes()
                done += len(frames)
        self.numbers, self.bases = torch.from_numpy(numbers), torch.from_numpy(bases)
        self.rows = torch.frombuffer(rows, dtype=torch.int32)
        self.lines = torch.frombuffer(known.table, dtype=torch.uint8).view(-1, FRAME_SIZE)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values())

    def to(self, device: torch.device) -> "LineTable":
        vars(self).update({name: part.to(device) for name, part in vars(self).items()})
        return self

    def __getitem__(self, steps: Tensor) -> Tensor:
        numbers = self.numbers.index_select(0, steps) + self.bases.index_select(0, steps)[:, None]
        rows = self.rows.index_select(0, numbers.flatten())
        return self.lines.index_select(0, rows).view(-1, FRAME_SIZE, FRAME_SIZE)


def _number_lines(frames: np.ndarray, known: _LineIndex) -> tuple[np.ndarray, np.ndarray]:
    """Return the table rows that the frames use, and each line's index (T, 84) among those rows."""
    words = frames.view(np.uint32)
    changed = np.ones(frames.shape[:2], bool)
    changed[1:] = (words[1:] != words[:-1]).any(axis=2)
    by_height = frames.transpose(1, 0, 2)[changed.T]  # so that a line's repeats follow it
    lines = by_height.view(f"V{FRAME_SIZE}")[:, 0].tolist()
    used, numbers = np.unique(np.array([known[x] for x in lines], np.int32), return_inverse=True)
    return used, numbers[changed.T.cumsum() - 1].reshape(FRAME_SIZE, -1).T
