"""How training runs a model: in micro-batches, in bf16, compiled, or as CUDA graphs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dt_cnt.engine.cuda_graphs import Graphs
from dt_cnt.progress import say
from dt_cnt.runtime.devices import has_bf16
from dt_cnt.runtime.distributed import world
from dt_cnt.settings.common import TrainSettings


class Runner:
    """Wraps a training step's forward pass, `function`, in whatever the settings ask for."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        model: nn.Module,
        settings: TrainSettings,
        device: torch.device,
    ) -> None:
        self.settings, self.device, self._model = settings, device, model
        self._call = torch.compile(function, dynamic=False) if settings.compile else function
        self._graphs: Graphs | None = None
        self._graphed = settings.cuda_graphs and device.type == "cuda" and world().size == 1
        if settings.cuda_graphs and not self._graphed:
            say("This run has no CUDA graphs: they need one process, on a CUDA device.")
        if settings.bf16 and device.type == "cpu" and not has_bf16():
            say("This CPU has no bf16 instructions, so train.bf16 makes the run slower.")

    def _forward(self, *args: Any) -> Tensor:
        bf16, cached = self.settings.bf16, not self._graphed  # a graph must do its own casts
        with torch.autocast(self.device.type, torch.bfloat16, bf16, cached):
            return self._call(*args)

    def __call__(self, *args: Any) -> Tensor:
        if self._graphed and self._graphs is None:
            self._graphs = Graphs(self._forward, self._model, *args)
        return (self._graphs or self._forward)(*args)


def micro_batches(share: slice, size: int) -> list[slice]:
    """Split a process's share of the batch, counting from its start."""
    return [slice(first, first + size) for first in range(0, share.stop - share.start, size)]


class Prefetcher:
    """Make the next update's tensors in a thread, pinned, so that copying them blocks nothing."""

    def __init__(self, make: Callable[[int], list[Any]], device: torch.device) -> None:
        self.make, self.device = make, device
        self._pool = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Any]]] = {}

    def _pinned(self, update: int) -> list[Any]:
        tensors = self.make(update)
        if self.device.type != "cuda":
            return tensors
        with torch.cuda.device(self.device):
            return tree_map_only(Tensor, Tensor.pin_memory, tensors)

    def __call__(self, update: int) -> list[Any]:
        job = self._ahead.get(update) or self._pool.submit(self._pinned, update)
        self._ahead = {update + 1: self._pool.submit(self._pinned, update + 1)}
        return tree_map_only(Tensor, lambda x: x.to(self.device, non_blocking=True), job.result())
