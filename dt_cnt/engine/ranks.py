"""The processes of one run, as torchrun starts them. Alone, a process is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from dt_cnt import progress
from dt_cnt.errors import UserError

PATIENCE = timedelta(hours=24)  # the others wait while the first imports data, or plays


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    control: Any = None  # a group on the CPU, so that agreeing never waits for a GPU

    @property
    def first(self) -> bool:
        """Say whether this is the process that writes and evaluates."""
        return self.rank == 0

    @property
    def key(self) -> tuple[int, ...]:
        """Return what to add to a random stream's name, to make it this process's own."""
        return (self.rank,) if self.rank else ()

    def share(self, batch_size: int) -> slice:
        """Return this process's places in the global batch."""
        if batch_size < self.size:
            raise UserError(f"--batch-size must be at least the number of processes, {self.size}.")
        return slice(*(batch_size * (self.rank + edge) // self.size for edge in (0, 1)))

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier(self.control)

    def largest(self, value: int) -> int:
        """Return the largest of the processes' values."""
        shared = torch.tensor(value)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, self.control)
        return int(shared)

    @contextmanager
    def first_goes_first(self) -> Iterator[None]:
        """Let the first process make the files that the others will then find."""
        if not self.first:
            self.wait()
        yield
        if self.first:
            self.wait()
        self.wait()


_current = World()


def world() -> World:
    return _current


@contextmanager
def joined() -> Iterator[World]:
    """Join the other processes if torchrun started several. Only the first of them prints."""
    global _current
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "MASTER_ADDR" not in os.environ:
        yield _current
        return
    ours = not distributed.is_initialized()
    if ours:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, timeout=PATIENCE)
    control = distributed.new_group(backend="gloo", timeout=PATIENCE)
    _current = World(distributed.get_rank(), distributed.get_world_size(), control)
    try:
        with progress.silenced(not _current.first):
            yield _current
    finally:
        _current = World()
        distributed.destroy_process_group(None if ours else control)
