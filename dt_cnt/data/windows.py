"""Batches of context-K windows, gathered from a store's steps."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.atari.chunks import FrameFile
from dt_cnt.data.atari.lines import LineTable
from dt_cnt.data.spaces import Nest, Space, Spaces, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.engine import limits
from dt_cnt.engine.seeds import Shuffle
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress, say

SAMPLE_STEPS = 10_000
WORST_FRAME_BYTES = 8000  # in memory, if no line of any frame recurs
MEMORY_PER_STORED_BYTE = 20  # above what the table of lines takes for each byte of a store


class Batch(NamedTuple):
    returns_to_go: Tensor  # (B, K) float32, in the data's unit, this step's reward included
    states: Nest  # Atari: (B, K, 4, 84, 84) uint8, oldest frame first. Else (B, K, ...), or a dict
    actions: Tensor  # (B, K) int64, or (B, K, A) float32
    first_step: Tensor  # (B,) int64, the episode time of the window's first step
    mask: Tensor  # (B, K) bool, False on the padding that follows an episode shorter than K


def as_tensor(space: Space, steps: np.ndarray) -> Tensor:
    """Return steps as a model gets them: uint8 images, float32 vectors, choices counted from 0."""
    if space.kind == "discrete":
        return torch.tensor(steps, dtype=torch.int64) - space.start
    return torch.tensor(steps, dtype=torch.uint8 if space.kind == "image" else torch.float32)


class Windows:
    """One window for each step of a store, or of the chosen `episodes` of it.

    A window starts at its step, or earlier where that keeps it K steps long, as in the Decision
    Transformer's own sampler. Atari's frames are held once, unstacked and compressed. They stay in
    the file with `on_disk`, which is the default when they might take over half of the memory.
    """

    def __init__(
        self,
        store: Store,
        context: int = 30,
        episodes: Sequence[int] | None = None,
        *,
        on_disk: bool | None = None,
        spaces: Spaces | None = None,
    ) -> None:
        chosen = list(range(len(store)) if episodes is None else episodes)
        if context < 1 or not chosen:
            raise UserError("Windows need a context of at least 1, and at least one episode.")
        self.context, self.device = context, torch.device("cpu")
        self.spaces = spaces or store.spaces
        lengths = torch.from_numpy(store.lengths[chosen])
        self._ends = lengths.cumsum(0)
        self._starts = self._ends - lengths
        self._in_store = torch.from_numpy(store.episode_starts[chosen]) - self._starts
        self._size = int(self._ends[-1])
        self._shuffle = Shuffle(len(self), "windows")
        self._spans = [slice(store.episode_starts[i], store.episode_ends[i]) for i in chosen]
        action = self.spaces.action
        actions = action.checked(store.actions, f"The actions of {store.path}")
        actions = actions if action.n else actions.reshape(len(actions), -1)
        self._actions = self._column(as_tensor(action, actions[s]) for s in self._spans)
        returns = (store.rewards[s][::-1].cumsum(dtype=np.float64)[::-1] for s in self._spans)
        self._returns = self._column(torch.tensor(r.copy()).float() for r in returns)
        with Progress("Loading", len(self), "steps") as progress:
            self._observations = self._load(store, on_disk, progress)

    def __len__(self) -> int:
        return self._size

    def _column(self, episodes: Iterator[Tensor]) -> Tensor:
        """Join the episodes. One more row, of zeros, stands for everything outside of them."""
        first = next(episodes)
        column, done = first.new_zeros(len(self) + 1, *first.shape[1:]), len(first)
        column[:done] = first
        for episode in episodes:
            column[done : done + len(episode)] = episode
            done += len(episode)
        return column

    def _load(self, store: Store, on_disk: bool | None, bar: Progress) -> Nest:
        def episodes(path: str) -> Iterator[np.ndarray]:
            for steps in store.observations(path, self._spans):
                yield steps
                bar.advance(len(steps) if path == first_path else 0)

        paths = dict(leaves(self.spaces.observation.nest))
        first_path = next(iter(paths))
        size = len(self) * sum(4 * math.prod(s.shape) for s in paths.values() if s.kind != "image")
        size += len(self) * sum(s.size for s in paths.values() if s.kind == "image")
        if store.game:
            stored = store.path.stat().st_size * len(self) / len(store.actions)
            size = min(len(self) * WORST_FRAME_BYTES, int(stored * MEMORY_PER_STORED_BYTE))
        takes = f"The observations of {store.path} may take {size / 1e9:.0f} GB"
        if store.game and on_disk is None and (on_disk := size > limits.memory() / 2):
            say(f"{takes}, so they are read from disk.")
        if store.game and on_disk:
            return FrameFile(store)
        if size > limits.memory():
            advice = "Leave them on disk" if store.game else "Use fewer --transitions"
            raise UserError(f"{takes}, more than this run's memory. {advice}.")
        if store.game:
            return LineTable(episodes(""), len(self))

        def column(path: str, space: Space) -> Tensor:
            what = f"The observations{path} of {store.path}"
            return self._column(as_tensor(space, space.checked(e, what)) for e in episodes(path))

        return mapped(column, self.spaces.observation.paths(), self.spaces.observation.nest)

    def move(self, device: torch.device) -> bool:
        """Make the windows on the device from now on, if the data takes under half of it."""
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
        if isinstance(self._observations, FrameFile):
            return False
        if sum(column.nbytes for _, column in leaves(self._observations)) > free / 2:
            return False
        self._observations = mapped(lambda column: column.to(device), self._observations)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, value.to(device))
        self.device, self._shuffle = device, Shuffle(len(self), "windows", device)
        return True

    def _take(self, rows: Tensor) -> Nest:
        """Return the observations at rows of any shape."""
        flat = rows.flatten()
        if isinstance(self._observations, FrameFile):
            episode = torch.searchsorted(self._ends[:-1], flat, right=True)
            stored = (flat + self._in_store[episode]).where(flat < len(self), -1)
            found = torch.from_numpy(self._observations.read(stored.numpy()))
        else:
            found = mapped(lambda column: column[flat], self._observations)
        return mapped(lambda steps: steps.unflatten(0, rows.shape), found)

    def _evenly(self) -> Tensor:
        return torch.arange(0, len(self), max(len(self) // SAMPLE_STEPS, 1), device=self.device)

    def frame_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and spread (84, 84) of about 10,000 evenly spaced frames."""
        rows = self._evenly()
        parts = (self._take(part).double() for part in rows.split(250))
        totals = sum(torch.stack([part.sum(0), part.square().sum(0)]) for part in parts)
        mean, square = torch.as_tensor(totals / len(rows)).cpu()
        return mean.float(), (square - mean**2).clamp(min=0).sqrt().float()

    def mean_frame(self) -> Tensor:
        return self.frame_moments()[0]

    def moments(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the mean and spread of "returns", "actions", and each vector by its path."""
        columns = dict(leaves(self._observations)) | {"returns": self._returns}
        found = {}
        for name, column in (columns | {"actions": self._actions}).items():
            if isinstance(column, Tensor) and column.is_floating_point():
                std, mean = torch.std_mean(column[:-1], 0, correction=0)
                constant = std <= 1e-6 * mean.abs()
                found[name] = mean.cpu(), std.masked_fill(constant, 1).cpu()
        return found

    def lowest_return_to_go(self) -> float:
        return float(self._returns.min())

    def _first(self, indices: Tensor, start: Tensor, end: Tensor) -> Tensor:
        return indices.minimum(end - self.context).maximum(start)

    def _rows(self, indices: Tensor, before: int = 0, after: int = 0) -> tuple[Tensor, Tensor]:
        """Return each window's rows (B, before + K + after), and its first step's episode time."""
        episode = torch.searchsorted(self._ends, indices, right=True)
        start, end = self._starts[episode], self._ends[episode]
        first = self._first(indices, start, end)
        rows = first[:, None] + torch.arange(-before, self.context + after, device=self.device)
        inside = (rows >= start[:, None]) & (rows < end[:, None])
        return rows.where(inside, len(self)), first - start

    def labels(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions and the mask alone, which costs next to nothing."""
        rows, _ = self._rows(indices)
        return self._actions[rows], rows < len(self)

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        """Return what `assemble` takes, with frames unstacked. Nothing here waits for a device."""
        rows, first_step = self._rows(indices, self.spaces.stack - 1)
        states, rows = self._take(rows), rows[:, self.spaces.stack - 1 :]
        values = self._returns[rows], states, self._actions[rows], first_step, rows < len(self)
        return dict(zip(Batch._fields, values, strict=True))

    def _stacked(self, fields: dict[str, Nest]) -> dict[str, Nest]:
        if self.spaces.stack == 1:
            return fields
        return fields | {"states": fields["states"].unfold(1, self.spaces.stack, 1).movedim(-1, 2)}

    def assemble(self, fields: dict[str, Nest]) -> Any:
        """Make a batch. Its stacks are views of the frames."""
        return Batch(**self._stacked(fields))

    def gather(self, indices: Tensor | Sequence[int], device: torch.device | str = "cpu") -> Batch:
        """Return the windows of the given steps. `states` is a view: stacks share their frames."""
        steps = torch.as_tensor(indices, dtype=torch.int64, device=self.device)
        if len(steps) and not 0 <= steps.min() <= steps.max() < len(self):
            raise IndexError(f"windows are numbered 0 to {len(self) - 1}")
        return self.assemble(mapped(lambda field: field.to(device), self.fields(steps)))

    def indices(self, update: int, batch_size: int, seed: int = 0) -> Tensor:
        """Return the windows of an update. Each pass visits every window once, in a new order."""
        return self._shuffle.batch(update, batch_size, seed)

    def batch(
        self, update: int, batch_size: int, seed: int = 0, device: torch.device | str = "cpu"
    ) -> Batch:
        """Return the batch for an update, counted from 0: a pure function of the arguments."""
        return self.gather(self.indices(update, batch_size, seed), device)
