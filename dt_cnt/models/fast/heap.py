"""Keeping freed memory for the next update, where the C library is glibc.

By default glibc hands large freed blocks back to the system, so every update of a convolutional
network pays a page fault for each 4 KB of its activations.
"""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # mallopt's parameters, from malloc.h
KEPT_BYTES = 1 << 30


def keep_freed_memory() -> None:
    """Serve all allocations from the heap, and shrink it only when over 1 GB at its end is free.

    This holds until the process ends, since glibc cannot return to its adaptive thresholds.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
