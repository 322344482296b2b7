"""Keeping freed memory for the next update.

glibc hands large blocks back to the system, so each update would fault their pages in again.
"""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that every version takes
        mallopt(M_TRIM_THRESHOLD, (1 << 31) - 1)
