"""Batches of context-K windows, gathered from unstacked frames."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.protocol import FRAME_SHAPE, FRAME_STACK
from dt_cnt.data.store import Store
from dt_cnt.engine.seeds import Shuffle
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress


class Batch(NamedTuple):
    returns_to_go: Tensor  # (B, K) float32, in the data's unit, this step's reward included
    states: Tensor  # (B, K, 4, 84, 84) uint8, oldest frame first
    actions: Tensor  # (B, K) int64
    first_step: Tensor  # (B,) int64, the episode time of the window's first step
    mask: Tensor  # (B, K) bool, False on the padding that follows an episode shorter than K


def _check_fits(store: Store, needed: int) -> None:
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > memory:
            raise UserError(
                f"The frames of {store.path} take {needed / 1e9:.0f} GB, and this machine has "
                f"{memory / 1e9:.0f} GB of memory. Train on fewer with --transitions."
            )


class Windows:
    """One window for each step of a store, or of the chosen `episodes` of it.

    A window starts at its step, or earlier where that keeps it K steps long, as in the Decision
    Transformer's own sampler. The frames are held once, unstacked: 7 KB a step.
    """

    def __init__(
        self, store: Store, context: int = 30, episodes: Sequence[int] | None = None
    ) -> None:
        chosen = list(range(len(store)) if episodes is None else episodes)
        if context < 1 or not chosen:
            raise UserError("Windows need a context of at least 1, and at least one episode.")
        self.context = context
        lengths = torch.from_numpy(store.lengths[chosen])
        self._ends = lengths.cumsum(0)
        self._starts = self._ends - lengths
        steps = int(self._ends[-1])
        _check_fits(store, steps * FRAME_SHAPE[0] * FRAME_SHAPE[1])
        # Each has one more row, of zeros, that stands for everything outside an episode.
        self._frames = torch.from_numpy(np.zeros((steps + 1, *FRAME_SHAPE), np.uint8))
        self._actions = torch.zeros(steps + 1, dtype=torch.int64)
        self._returns = torch.zeros(steps + 1)
        with Progress("Loading", steps, "steps") as progress:
            for index, start in zip(chosen, self._starts.tolist(), strict=True):
                episode = store[index]
                rows = slice(start, start + len(episode))
                self._frames.numpy()[rows] = episode.frames
                self._actions.numpy()[rows] = episode.actions
                self._returns.numpy()[rows] = episode.rewards[::-1].cumsum(dtype=np.float64)[::-1]
                progress.advance(len(episode))
        self._shuffle = Shuffle(steps, "windows")

    def __len__(self) -> int:
        return len(self._actions) - 1

    def mean_frame(self) -> Tensor:
        """Return the mean (84, 84) of about 10,000 evenly spaced frames."""
        spaced = self._frames.numpy()[: len(self) : max(len(self) // 10_000, 1)]
        return torch.from_numpy(spaced.mean(axis=0, dtype=np.float64)).float()

    def lowest_return_to_go(self) -> float:
        return float(self._returns.min())

    def _rows(self, indices: Tensor, before: int) -> tuple[Tensor, Tensor]:
        """Return the rows (B, before + K) of each window, and its first step's episode time."""
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"windows are numbered 0 to {len(self) - 1}")
        episode = torch.searchsorted(self._ends, indices, right=True)
        start, end = self._starts[episode], self._ends[episode]
        first = indices.minimum(end - self.context).maximum(start)
        rows = first[:, None] + torch.arange(-before, self.context)
        inside = (rows >= start[:, None]) & (rows < end[:, None])
        return rows.where(inside, len(self)), first - start

    def labels(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions and the mask alone, which costs next to nothing."""
        rows, _ = self._rows(indices, 0)
        return self._actions[rows], rows < len(self)

    def gather(self, indices: Tensor | Sequence[int], device: torch.device | str = "cpu") -> Batch:
        """Return the windows of the given steps. `states` is a view: stacks share their frames."""
        rows, first_step = self._rows(torch.as_tensor(indices, dtype=torch.int64), FRAME_STACK - 1)
        frames = self._frames.index_select(0, rows.flatten()).unflatten(0, rows.shape).to(device)
        rows = rows[:, FRAME_STACK - 1 :]
        return Batch(
            self._returns[rows].to(device),
            frames.unfold(1, FRAME_STACK, 1).permute(0, 1, 4, 2, 3),
            self._actions[rows].to(device),
            first_step.to(device),
            (rows < len(self)).to(device),
        )

    def indices(self, update: int, batch_size: int, seed: int = 0) -> Tensor:
        """Return the windows of an update. Each pass visits every window once, in a new order."""
        return self._shuffle.batch(update, batch_size, seed)

    def batch(
        self, update: int, batch_size: int, seed: int = 0, device: torch.device | str = "cpu"
    ) -> Batch:
        """Return the batch for an update, counted from 0: a pure function of the arguments."""
        return self.gather(self.indices(update, batch_size, seed), device)
