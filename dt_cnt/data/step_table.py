"""Steps as rows of numbers, episode after episode, and batches of a few such rows in a row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.data.rewards import has_fixed_horizon
from dt_cnt.data.spaces import MASK, Nest, Space, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.data.transitions import final_observations
from dt_cnt.data.windows import Windows


def flat(space: Space, steps: Nest) -> Tensor:
    """Return a model's steps (N, ...) as rows of floats. A choice becomes a 1 among zeros."""

    def columns(part: Space, values: Tensor) -> Tensor:
        return (F.one_hot(values, part.n) if part.n else values.reshape(len(values), -1)).float()

    return torch.cat([x for _, x in leaves(mapped(columns, space.nest, steps))], 1)


def width(space: Space) -> int:
    return sum(part.n or math.prod(part.model_shape) for _, part in leaves(space.nest))


class StepTable(NamedTuple):
    states: Tensor  # (N, D)
    actions: Tensor  # (N, A)
    changes: Tensor  # (N, D) NaN where the logs lack the next state
    rewards: Tensor  # (N,)
    ended: Tensor  # (N,) by the task itself
    times: Tensor  # (N,) within the episode


class StepBatch(NamedTuple):
    """A step and the n - 1 after it. Past its episode's end, the last state is repeated."""

    features: Tensor  # (B, n + 1, F)
    allowed: Tensor  # (B, n + 1, choices) by the data's mask
    actions: Tensor  # (B, n), or (B, n, A)
    rewards: Tensor  # (B, n)
    continues: Tensor  # (B, n) False where the task ends with that step
    logged: Tensor  # (B, n) False past the episode's end
    episodes: Tensor  # (B,)

    @property
    def mask(self) -> Tensor:
        return self.logged[:, :1]

    @property
    def targets(self) -> Tensor:
        return self.actions[:, :1]


class Steps(Windows):
    """`features` has a row for each step, and one after each episode. The algorithm sets it."""

    features: Tensor

    def __init__(self, store: Store, episodes: Sequence[int], ahead: int, **options: Any) -> None:
        super().__init__(store, 1, episodes, **options | {"longest": None})
        chosen, self.ahead = np.array(episodes, np.int64), ahead
        self.terminated = torch.from_numpy(store.terminated[chosen])
        self.fixed_horizon = has_fixed_horizon(store)
        self._has_final = torch.from_numpy(store.has_final[chosen])
        finals = final_observations(self, store, chosen, self._ends)
        steps = torch.arange(len(self))
        self.rows = steps + self._episodes(steps)  # of the steps, in `features`
        self._final_rows = self._ends + torch.arange(len(chosen))
        self.states = mapped(self.with_finals, self.observations[steps], finals)

    def with_finals(self, steps: Tensor, finals: Tensor | int = 0) -> Tensor:
        found = steps.new_empty(len(self) + len(self._ends), *steps.shape[1:])
        found[self.rows], found[self._final_rows] = steps, finals
        return found

    def table(self) -> StepTable:
        steps, states = torch.arange(len(self)), flat(self.spaces.observation, self.states)
        episodes = self._episodes(steps)
        last = steps + 1 == self._ends[episodes]
        changes = states[self.rows + 1] - states[self.rows]
        changes[last & ~self._has_final[episodes]] = torch.nan
        actions, ended = (
            flat(self.spaces.action, self.actions[:-1]),
            last & self.terminated[episodes],
        )
        times = steps - self._starts[episodes]
        return StepTable(states[self.rows], actions, changes, self.rewards[:-1], ended, times)

    def times(self) -> Tensor:
        """Return the episode time of each row of `features`."""
        steps = torch.arange(len(self))
        return self.with_finals(
            steps - self._starts[self._episodes(steps)], self._ends - self._starts
        )

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        episode = self._episodes(indices)
        end = self._ends[episode, None]
        ahead = indices[:, None] + torch.arange(self.ahead + 1, device=self.device)
        rows, steps = ahead.minimum(end) + episode[:, None], ahead[:, :-1].minimum(end - 1)
        allowed = self.states[MASK][rows] != 0 if self.spaces.has_mask else rows[..., None] >= 0
        continues = ~(self.terminated[episode, None] & (steps + 1 == end))
        values = self.features[rows], allowed, self.actions[steps], self.rewards[steps], continues
        return dict(zip(StepBatch._fields, (*values, ahead[:, :-1] < end, episode), strict=True))

    def assemble(self, fields: dict[str, Nest]) -> StepBatch:
        return StepBatch(**fields)
