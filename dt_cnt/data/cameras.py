"""A camera's frames: shrinking them, and passing them on without holding a whole episode."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

MAX_SIDE = 4096  # of a camera's frame. Up to this size, `shrink` is exact


def shrunk_size(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Return the (height, width) whose longer side is at most `longest`, in the same proportion."""
    factor = min(longest / max(size), 1)
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


@lru_cache(maxsize=32)
def _overlaps(old: int, new: int) -> np.ndarray:
    """Return how much of each old pixel lies in each new one (new, old). Each row sums to `old`."""
    old_starts, new_starts = np.arange(old) * new, np.arange(new)[:, None] * old
    overlaps = np.minimum(old_starts + new, new_starts + old) - np.maximum(old_starts, new_starts)
    return overlaps.clip(min=0).astype(np.float32)


def shrink(frames: Any, size: tuple[int, ...], library: Any = np) -> Any:
    """Shrink uint8 frames (N, H, W, 3) to a (height, width), by averaging over each pixel's area.

    `library` is NumPy or torch. Every sum is a whole number that float32 holds exactly, so an
    import, a rollout and an exported policy all get the very same pixels.
    """
    (count, height, width, colours), new_height, new_width = frames.shape, *size
    if (height, width) == (new_height, new_width):
        return frames

    def averaged(pixels: Any, old: int, new: int) -> Any:
        sums = library.asarray(_overlaps(old, new)) @ pixels
        return library.floor((sums + (old / 2 + 0.25)) / old)  # the 0.25 keeps clear of ties

    rows = library.asarray(frames, dtype=library.float32).reshape(count, height, -1)
    rows = averaged(rows, height, new_height).reshape(count, new_height, width, colours)
    return library.asarray(averaged(rows, width, new_width), dtype=library.uint8)


@dataclass(frozen=True)
class Footage:
    """An episode's frames, which are decoded as they are written to a store."""

    shape: tuple[int, ...]  # (T, height, width, 3)
    frames: Callable[[], Iterator[np.ndarray]]  # yields each as (1, height, width, 3)
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.uint8)

    def __len__(self) -> int:
        return self.shape[0]
