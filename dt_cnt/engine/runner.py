"""How training calls a model: in parts, in bf16, compiled, as graphs, and across processes."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dt_cnt.config import TrainSettings
from dt_cnt.engine.devices import has_bf16
from dt_cnt.engine.graphs import Graphs
from dt_cnt.engine.ranks import world
from dt_cnt.progress import say


class Runner:
    """Evaluation and saving use the plain model; only updates come through here."""

    def __init__(self, model: nn.Module, settings: TrainSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.share = world().share(settings.batch_size)
        self._parallel = nn.parallel.DistributedDataParallel(model) if world().size > 1 else None
        self._call: Callable[..., Any] = self._parallel or model
        self._graphs: Graphs | None = None
        self._model, self._graphed = model, settings.cuda_graphs
        if self._graphed and (device.type != "cuda" or self._parallel):
            self._graphed = False
            say("This run has no CUDA graphs: they need one process, on a CUDA device.")
        if settings.bf16 and device.type == "cpu" and not has_bf16():
            say("This CPU has no bf16 instructions, so train.bf16 makes the run slower.")
        if settings.compile:
            self._call = torch.compile(self._call, dynamic=False)

    def parts(self, size: int) -> Iterator[slice]:
        """Split this process's share. Gradients are exchanged after the last part alone."""
        count = self.share.stop - self.share.start
        for first in range(0, count, size):
            more = first + size < count
            with self._parallel.no_sync() if self._parallel and more else nullcontext():
                yield slice(first, first + size)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        bf16, cached = self.settings.bf16, not self._graphed  # a graph must do its own casts
        with torch.autocast(self.device.type, torch.bfloat16, bf16, cached):
            return self._call(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._graphed and self._graphs is None:
            self._graphs = Graphs(self._forward, self._model, *args, **kwargs)
        return (self._graphs or self._forward)(*args, **kwargs)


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
