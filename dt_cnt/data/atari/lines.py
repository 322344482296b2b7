"""Atari frames in memory, at about a tenth of their size.

Most lines of a screen recur. So a frame is 84 numbers, each of a line in one table, and reading it
is one lookup, on any device.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.atari.emulation import FRAME_SIZE

BLOCK = 2**15 // FRAME_SIZE  # frames that share a base


class LineTable:
    def __init__(self, episodes: Iterable[np.ndarray], steps: int) -> None:
        """Hold `steps` frames, and after them a black one."""
        # Each frame's numbers count from its own base, so that 16 bits hold them.
        numbers = np.zeros((steps + 1, FRAME_SIZE), np.int16)
        bases = np.zeros(steps + 1, np.int64)
        table, done = bytearray(FRAME_SIZE), 0
        for episode in episodes:
            for first in range(0, len(episode), BLOCK):
                frames = episode[first : first + BLOCK]
                lines, numbers[done : done + len(frames)] = _numbered(frames)
                bases[done : done + len(frames)] = len(table) // FRAME_SIZE
                table += lines.tobytes()
                done += len(frames)
        self.numbers, self.bases = torch.from_numpy(numbers), torch.from_numpy(bases)
        self.lines = torch.frombuffer(table, dtype=torch.uint8).view(-1, FRAME_SIZE)

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + self.bases.nbytes + self.lines.nbytes

    def to(self, device: torch.device) -> "LineTable":
        for name in ("numbers", "bases", "lines"):
            setattr(self, name, getattr(self, name).to(device))
        return self

    def __getitem__(self, rows: Tensor) -> Tensor:
        numbers = self.numbers.index_select(0, rows) + self.bases.index_select(0, rows)[:, None]
        return self.lines.index_select(0, numbers.flatten()).view(-1, FRAME_SIZE, FRAME_SIZE)


def _numbered(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the different lines of the frames, and the number of each line (T, 84) among them."""
    words = frames.view(np.uint32)
    changed = np.ones(frames.shape[:2], bool)
    changed[1:] = (words[1:] != words[:-1]).any(axis=2)
    by_height = frames.transpose(1, 0, 2)[changed.T]  # so that a line's repeats follow it
    lines, numbers = np.unique(by_height.view(f"V{FRAME_SIZE}")[:, 0], return_inverse=True)
    return lines, numbers[changed.T.cumsum() - 1].reshape(FRAME_SIZE, -1).T
