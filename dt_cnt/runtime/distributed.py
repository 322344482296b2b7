"""The processes of one run, as torchrun starts them. Alone, a process is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from dt_cnt import progress
from dt_cnt.errors import UserError

TIMEOUT = timedelta(hours=24)  # the other ranks wait while rank 0 imports data or evaluates


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    control: Any = None  # a group on the CPU, so that control messages never wait for a GPU

    @property
    def first(self) -> bool:
        """Say whether this is the process that writes and evaluates."""
        return self.rank == 0

    @property
    def key(self) -> tuple[int, ...]:
        """Return the suffix that makes a random stream's key unique to this process."""
        return (self.rank,) if self.rank else ()

    def share(self, batch_size: int) -> slice:
        """Return this process's slice of the global batch."""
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

    def share_weights(self, model: nn.Module) -> None:
        """Broadcast rank 0's weights to every process."""
        for tensor in [*model.parameters(), *model.buffers()] if self.size > 1 else ():
            if not nn.parameter.is_lazy(tensor):
                distributed.broadcast(shared := tensor.detach().cpu().contiguous(), 0, self.control)
                tensor.detach().copy_(shared)

    def all_reduce_sum(self, tensors: list[Tensor]) -> None:
        """All-reduce: replace each tensor by its sum over the processes."""
        if self.size > 1 and tensors:
            distributed.all_reduce(flat := torch.cat([x.flatten() for x in tensors]))
            for x, total in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
                x.copy_(total.view(x.shape))

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Let rank 0 run the block first, so that the other ranks find the files that it made."""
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
        distributed.init_process_group(backend, timeout=TIMEOUT)
    control = distributed.new_group(backend="gloo", timeout=TIMEOUT)
    _current = World(distributed.get_rank(), distributed.get_world_size(), control)
    try:
        with progress.silenced(not _current.first):
            yield _current
    finally:
        _current = World()
        distributed.destroy_process_group(None if ours else control)
