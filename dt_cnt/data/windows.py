"""The Decision Transformer's batches: windows of K consecutive steps, where K is the context."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data import units
from dt_cnt.data.observations import Observations
from dt_cnt.data.rewards import RewardTransform
from dt_cnt.data.spaces import MASK, Nest, Spaces, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.runtime.seeds import Shuffle

FRAMES_FOR_MOMENTS = 10_000


class Batch(NamedTuple):
    returns_to_go: Tensor  # (B, K) float32, unscaled. Each includes its own step's reward
    states: Nest  # (B, K, ...), or a dict of those. Atari: (B, K, 4, 84, 84) uint8, oldest first
    actions: Tensor  # (B, K) int64, or (B, K, A) float32
    first_step: Tensor  # (B,) int64, the timestep of the window's first step within its episode
    mask: Tensor  # (B, K) bool, False on the padding that follows an episode shorter than K

    @property
    def targets(self) -> Tensor:
        return self.actions


def padded(column: Tensor) -> Tensor:
    """Append a row of zeros. Every index that falls outside an episode is sent to this row."""
    return torch.cat([column, torch.zeros_like(column[:1])])


def _returns_to_go(rewards: np.ndarray, starts: np.ndarray) -> Tensor:
    cumulative = np.append(0, np.nan_to_num(rewards).cumsum(dtype=np.float64))
    ends = np.append(starts[1:], len(rewards))
    return torch.from_numpy(np.repeat(cumulative[ends], ends - starts) - cumulative[:-1]).float()


class Windows:
    """A data set with one window for each step of a store, or of the chosen `episodes`.

    Window i starts at step i, or earlier if that keeps it K steps long, as in the Decision
    Transformer's own sampler. With `on_disk`, Atari frames stay in the file. An episode of over
    `longest` steps is split, so that no return-to-go covers more steps than a rollout does.
    `transform` applies to `rewards`, but not to the returns-to-go.
    """

    def __init__(
        self,
        store: Store,
        context: int = 30,
        episodes: Sequence[int] | None = None,
        *,
        on_disk: bool | None = None,
        spaces: Spaces | None = None,
        longest: int | None = None,
        transform: RewardTransform | None = None,
    ) -> None:
        chosen = np.arange(len(store)) if episodes is None else np.array(episodes, np.int64)
        if context < 1 or not len(chosen):
            raise UserError("Windows need a context of at least 1, and at least one episode.")
        self.context, self.device = context, torch.device("cpu")
        self.spaces, lengths = spaces or store.spaces, store.lengths[chosen]
        timesteps = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        rows = timesteps + np.repeat(store.episode_starts[chosen], lengths)  # rows of the store
        starts = (timesteps % (longest or len(timesteps)) == 0).nonzero()[0]
        self._size, self._shuffle = len(rows), Shuffle(len(rows), "windows")
        self._starts = torch.from_numpy(starts)
        self._ends = torch.from_numpy(np.append(starts[1:], len(rows)))
        action = self.spaces.action
        actions = action.checked(store.actions, f"The actions of {store.path}")[rows]
        actions = actions if action.n else actions.reshape(len(actions), -1)
        self.actions = padded(units.as_tensor(action, actions))
        rewards = store.rewards[rows] if store.has_rewards else np.full(len(rows), np.nan)
        self.returns = padded(_returns_to_go(rewards, starts))
        rewards = transform(rewards) if transform else rewards
        self.rewards = padded(torch.from_numpy(rewards).float())
        del timesteps, actions, rewards  # free this memory before the observations are loaded
        self.observations = Observations(store, self.spaces, rows, on_disk)
        if self.spaces.has_mask:
            allowed = self.observations.columns[MASK].gather(1, self.actions[:, None])[:-1, 0]
            if len(wrong := rows[(allowed == 0).numpy()]):
                step = f"Step {wrong[0]:,} of {store.path}"
                raise UserError(f"{step} takes an action that its mask forbids.")

    def __len__(self) -> int:
        return self._size

    def move(self, device: torch.device) -> bool:
        """Move the data to the device if it fits, and gather there. Return whether it moved."""
        if not self.observations.move(device):
            return False
        for name, value in vars(self).items():
            if isinstance(value, Tensor | dict):
                setattr(self, name, mapped(lambda column: column.to(device), value))
        self.device, self._shuffle = device, Shuffle(len(self), "windows", device)
        return True

    def frame_moments(self, path: str = "") -> units.Moments:
        """Return the pixelwise mean and std of about 10,000 evenly spaced frames.

        `path` picks an image of a Dict observation.
        """
        stride = max(len(self) // FRAMES_FOR_MOMENTS, 1)
        rows = torch.arange(0, len(self), stride, device=self.device)
        frames = dict(leaves(self.observations.columns))[path]
        parts = (frames[part].double() for part in rows.split(250))
        totals = sum(torch.stack([part.sum(0), part.square().sum(0)]) for part in parts)
        mean, square = torch.as_tensor(totals / len(rows)).cpu()
        return mean.float(), (square - mean**2).clamp(min=0).sqrt().float()

    def spaced_frames(self, count: int) -> Tensor:
        """Return about `count` evenly spaced frames (N, 84, 84)."""
        stride = max(len(self) // count, 1)
        return self.observations[torch.arange(0, len(self), stride, device=self.device)].cpu()

    def moments(self) -> dict[str, units.Moments]:
        """Return the mean and std of each vector observation, by its path, and of "returns"."""
        columns = dict(leaves(self.observations.columns)) | {"returns": self.returns}
        return {
            name: units.moments(column[:-1])
            for name, column in columns.items()
            if isinstance(column, Tensor) and column.is_floating_point()
        }

    def _episodes(self, indices: Tensor) -> Tensor:
        return torch.searchsorted(self._ends, indices, right=True)

    def _first(self, indices: Tensor, start: Tensor, end: Tensor) -> Tensor:
        return indices.minimum(end - self.context).maximum(start)

    def _rows(self, indices: Tensor, before: int = 0, after: int = 0) -> tuple[Tensor, Tensor]:
        """Return each window's rows (B, before + K + after), and the timestep where it starts."""
        episode = self._episodes(indices)
        start, end = self._starts[episode], self._ends[episode]
        first = self._first(indices, start, end)
        rows = first[:, None] + torch.arange(-before, self.context + after, device=self.device)
        inside = (rows >= start[:, None]) & (rows < end[:, None])
        return rows.where(inside, len(self)), first - start

    def target_rows(self, indices: Tensor) -> Tensor:
        """Return the rows of the steps whose actions are targets, in the shape of Batch.mask."""
        return self._rows(indices)[0]

    def previous_actions(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action before each target step, and a mask of the steps that have one."""
        rows = self.target_rows(indices)
        return self.actions[rows - 1], rows > self._starts[self._episodes(indices), None]

    def labels(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return only the target actions and their mask, which is far cheaper than a batch."""
        rows, _ = self._rows(indices)
        return self.actions[rows], rows < len(self)

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        """Gather the tensors for `assemble`, with frames unstacked. This never syncs the device."""
        rows, first_step = self._rows(indices, self.spaces.stack - 1)
        states, rows = self.observations[rows], rows[:, self.spaces.stack - 1 :]
        values = self.returns[rows], states, self.actions[rows], first_step, rows < len(self)
        return dict(zip(Batch._fields, values, strict=True))

    def _stacked(self, steps: Nest) -> Nest:
        size = self.spaces.stack
        return steps if size == 1 else steps.unfold(1, size, 1).movedim(-1, 2)

    def assemble(self, fields: dict[str, Nest]) -> Any:
        """Build a batch from the result of `fields`. The frame stacks are views, not copies."""
        return Batch(**fields | {"states": self._stacked(fields["states"])})

    def gather(self, indices: Tensor | Sequence[int], device: torch.device | str = "cpu") -> Batch:
        """Return the windows of the given steps. `states` is a view: stacks share their frames."""
        steps = torch.as_tensor(indices, dtype=torch.int64, device=self.device)
        if len(steps) and not 0 <= steps.min() <= steps.max() < len(self):
            raise IndexError(f"windows are numbered 0 to {len(self) - 1}")
        return self.assemble(mapped(lambda field: field.to(device), self.fields(steps)))

    def indices(self, update: int, batch_size: int, seed: int = 0) -> Tensor:
        """Return an update's window indices. Each epoch visits every window, in a new order."""
        return self._shuffle.batch(update, batch_size, seed)

    def batch(
        self, update: int, batch_size: int, seed: int = 0, device: torch.device | str = "cpu"
    ) -> Batch:
        """Return the batch for an update, counted from 0: a pure function of the arguments."""
        return self.gather(self.indices(update, batch_size, seed), device)
