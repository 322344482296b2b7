"""Batches of context-K windows, gathered from unstacked frames."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK
from dt_cnt.data.chunks import FRAME_BYTES, FrameFile
from dt_cnt.data.store import Store
from dt_cnt.engine import limits
from dt_cnt.engine.seeds import Shuffle
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress, say

MEAN_FRAMES = 10_000


class Batch(NamedTuple):
    returns_to_go: Tensor  # (B, K) float32, in the data's unit, this step's reward included
    states: Tensor  # (B, K, 4, 84, 84) uint8, oldest frame first
    actions: Tensor  # (B, K) int64
    first_step: Tensor  # (B,) int64, the episode time of the window's first step
    mask: Tensor  # (B, K) bool, False on the padding that follows an episode shorter than K


def stacked(returns: Tensor, frames: Tensor, *rest: Tensor) -> Batch:
    """Make a batch of fields whose frames are (B, K + 3, 84, 84). Its stacks are views of them."""
    return Batch(returns, frames.unfold(1, FRAME_STACK, 1).permute(0, 1, 4, 2, 3), *rest)


class Windows:
    """One window for each step of a store, or of the chosen `episodes` of it.

    A window starts at its step, or earlier where that keeps it K steps long, as in the Decision
    Transformer's own sampler. The frames are held once, unstacked: 7 KB a step. They stay in the
    file with `on_disk`, which is the default when they would take over half of the memory.
    """

    def __init__(
        self,
        store: Store,
        context: int = 30,
        episodes: Sequence[int] | None = None,
        *,
        on_disk: bool | None = None,
    ) -> None:
        chosen = list(range(len(store)) if episodes is None else episodes)
        if context < 1 or not chosen:
            raise UserError("Windows need a context of at least 1, and at least one episode.")
        self.context, self.device = context, torch.device("cpu")
        lengths = torch.from_numpy(store.lengths[chosen])
        self._ends = lengths.cumsum(0)
        self._starts = self._ends - lengths
        self._in_store = torch.from_numpy(store.episode_starts[chosen]) - self._starts
        steps = int(self._ends[-1])
        self._shuffle = Shuffle(steps, "windows")
        # Each has one more row, of zeros, that stands for everything outside an episode.
        self._actions = torch.zeros(steps + 1, dtype=torch.int64)
        self._returns = torch.zeros(steps + 1)
        spans = [slice(*pair) for pair in torch.stack([self._starts, self._ends], 1).tolist()]
        for index, rows in zip(chosen, spans, strict=True):
            stored = slice(store.episode_starts[index], store.episode_ends[index])
            self._actions.numpy()[rows] = store.actions[stored]
            self._returns.numpy()[rows] = store.rewards[stored][::-1].cumsum(dtype=np.float64)[::-1]

        size = f"The frames of {store.path} take {steps * FRAME_BYTES / 1e9:.0f} GB"
        if on_disk is None and (on_disk := steps * FRAME_BYTES > limits.memory() / 2):
            say(f"{size}, so they are read from disk.")
        self._frames: Tensor | FrameFile
        if on_disk:
            self._frames = FrameFile(store)
            return
        if steps * FRAME_BYTES > limits.memory():
            raise UserError(f"{size}, more than this run's memory. Leave them on disk.")
        frames = np.zeros((steps + 1, *FRAME_SHAPE), np.uint8)
        with Progress("Loading", steps, "steps") as progress:
            for index, rows in zip(chosen, spans, strict=True):
                frames[rows] = store[index].frames
                progress.advance(rows.stop - rows.start)
        self._frames = torch.from_numpy(frames)

    def __len__(self) -> int:
        return len(self._actions) - 1

    def move(self, device: torch.device) -> bool:
        """Make the windows on the device from now on, if the frames take under half of it."""
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
        if isinstance(self._frames, FrameFile) or self._frames.numel() > free / 2:
            return False
        for name in ("_starts", "_ends", "_actions", "_returns", "_frames"):
            setattr(self, name, getattr(self, name).to(device))
        self.device, self._shuffle = device, Shuffle(len(self), "windows", device)
        return True

    def _take(self, rows: Tensor) -> Tensor:
        if isinstance(self._frames, Tensor):
            return self._frames.index_select(0, rows)
        episode = torch.searchsorted(self._ends[:-1], rows, right=True)
        stored = (rows + self._in_store[episode]).where(rows < len(self), -1)
        return torch.from_numpy(self._frames.read(stored.numpy()))

    def mean_frame(self) -> Tensor:
        """Return the mean (84, 84) of about 10,000 evenly spaced frames."""
        rows = torch.arange(0, len(self), max(len(self) // MEAN_FRAMES, 1), device=self.device)
        total = sum(self._take(part).sum(0, dtype=torch.float64) for part in rows.split(1000))
        return torch.as_tensor(total / len(rows)).float().cpu()

    def lowest_return_to_go(self) -> float:
        return float(self._returns.min())

    def _rows(self, indices: Tensor, before: int) -> tuple[Tensor, Tensor]:
        """Return the rows (B, before + K) of each window, and its first step's episode time."""
        episode = torch.searchsorted(self._ends, indices, right=True)
        start, end = self._starts[episode], self._ends[episode]
        first = indices.minimum(end - self.context).maximum(start)
        rows = first[:, None] + torch.arange(-before, self.context, device=self.device)
        inside = (rows >= start[:, None]) & (rows < end[:, None])
        return rows.where(inside, len(self)), first - start

    def labels(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions and the mask alone, which costs next to nothing."""
        rows, _ = self._rows(indices, 0)
        return self._actions[rows], rows < len(self)

    def fields(self, indices: Tensor) -> list[Tensor]:
        """Return what `stacked` takes. Nothing here waits for a device."""
        rows, first_step = self._rows(indices, FRAME_STACK - 1)
        frames = self._take(rows.flatten()).unflatten(0, rows.shape)
        rows = rows[:, FRAME_STACK - 1 :]
        return [self._returns[rows], frames, self._actions[rows], first_step, rows < len(self)]

    def gather(self, indices: Tensor | Sequence[int], device: torch.device | str = "cpu") -> Batch:
        """Return the windows of the given steps. `states` is a view: stacks share their frames."""
        steps = torch.as_tensor(indices, dtype=torch.int64, device=self.device)
        if len(steps) and not 0 <= steps.min() <= steps.max() < len(self):
            raise IndexError(f"windows are numbered 0 to {len(self) - 1}")
        return stacked(*(field.to(device) for field in self.fields(steps)))

    def indices(self, update: int, batch_size: int, seed: int = 0) -> Tensor:
        """Return the windows of an update. Each pass visits every window once, in a new order."""
        return self._shuffle.batch(update, batch_size, seed)

    def batch(
        self, update: int, batch_size: int, seed: int = 0, device: torch.device | str = "cpu"
    ) -> Batch:
        """Return the batch for an update, counted from 0: a pure function of the arguments."""
        return self.gather(self.indices(update, batch_size, seed), device)
