"""How much of the machine this process may use. A container or a job may allow less than it has."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
JOBS = "DT_CNT_JOBS"  # the variable in which a sweep says how many runs share the machine


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limit of this process's control group, and of each one above it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller; version 2 has one, and names none.
        top, name = CGROUPS / controllers, "memory.limit_in_bytes" if controllers else "memory.max"
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                yield int((top / folder / name).read_text())


def _slurm_limits() -> Iterator[int]:
    """Some clusters enforce these without control groups. 0 means all of the node's memory."""

    def number(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else 0

    megabytes = number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    if megabytes:
        yield megabytes << 20


def memory() -> float:
    """Return the bytes that this process may use: its share of the tightest limit."""
    limits: list[float] = [*_cgroup_limits(), *_slurm_limits(), math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    sharers = (int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", JOBS))
    return min(limits) / math.prod(sharers)


def ran_out(error: BaseException) -> bool:
    """Say whether the error is for lack of memory. torch has no class for that on a CPU."""
    words = "can't allocate memory", "out of memory", "bad_alloc", "could not create a primitive"
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )
