"""Logged steps as one flat table, and batches of n consecutive steps from it for FQI."""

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
    """Flatten a model's inputs (N, ...) to (N, width). Discrete values become one-hot."""

    def columns(part: Space, values: Tensor) -> Tensor:
        return (F.one_hot(values, part.n) if part.n else values.reshape(len(values), -1)).float()

    return torch.cat([x for _, x in leaves(mapped(columns, space.nest, steps))], 1)


def width(space: Space) -> int:
    return sum(part.n or math.prod(part.model_shape) for _, part in leaves(space.nest))


class StepTable(NamedTuple):
    states: Tensor  # (N, D)
    actions: Tensor  # (N, A)
    changes: Tensor  # (N, D): the next state minus this one, or NaN where it was not logged
    rewards: Tensor  # (N,)
    terminated: Tensor  # (N,)
    times: Tensor  # (N,): the timestep within the episode


class StepBatch(NamedTuple):
    """Windows of n steps. Past the end of an episode, its last state is repeated."""

    features: Tensor  # (B, n + 1, F)
    allowed: Tensor  # (B, n + 1, actions): the data's action mask
    actions: Tensor  # (B, n), or (B, n, A)
    rewards: Tensor  # (B, n)
    continues: Tensor  # (B, n): False where the episode terminates
    logged: Tensor  # (B, n): False past the end of the episode
    episodes: Tensor  # (B,)

    @property
    def mask(self) -> Tensor:
        return self.logged[:, :1]

    @property
    def targets(self) -> Tensor:
        return self.actions[:, :1]


class StepWindows(Windows):
    """FQI sets `features`, with a row for each step and for each episode's final observation."""

    features: Tensor

    def __init__(self, store: Store, episodes: Sequence[int], n: int, **options: Any) -> None:
        super().__init__(store, 1, episodes, **options | {"longest": None})
        chosen, self.horizon = np.array(episodes, np.int64), n
        self.terminated = torch.from_numpy(store.terminated[chosen])
        self.fixed_horizon = has_fixed_horizon(store)
        self._has_final = torch.from_numpy(store.has_final[chosen])
        finals = final_observations(self, store, chosen, self._ends)
        steps = torch.arange(len(self))
        self.rows = steps + self._episodes(steps)  # each step's row in `features`
        self._final_rows = self._ends + torch.arange(len(chosen))
        self.states = mapped(self.with_finals, self.observations[steps], finals)

    def with_finals(self, steps: Tensor, finals: Tensor | int = 0) -> Tensor:
        """Insert a row from `finals` after each episode's steps."""
        merged = steps.new_empty(len(self) + len(self._ends), *steps.shape[1:])
        merged[self.rows], merged[self._final_rows] = steps, finals
        return merged

    def table(self) -> StepTable:
        steps, states = torch.arange(len(self)), flat(self.spaces.observation, self.states)
        episodes = self._episodes(steps)
        last = steps + 1 == self._ends[episodes]
        changes = states[self.rows + 1] - states[self.rows]
        changes[last & ~self._has_final[episodes]] = torch.nan
        actions = flat(self.spaces.action, self.actions[:-1])
        terminated, times = last & self.terminated[episodes], steps - self._starts[episodes]
        return StepTable(states[self.rows], actions, changes, self.rewards[:-1], terminated, times)

    def times(self) -> Tensor:
        """Return the timestep of each row of `features`."""
        steps = torch.arange(len(self))
        times = steps - self._starts[self._episodes(steps)]
        return self.with_finals(times, self._ends - self._starts)

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        episode = self._episodes(indices)
        end = self._ends[episode, None]
        window = indices[:, None] + torch.arange(self.horizon + 1, device=self.device)
        rows, steps = window.minimum(end) + episode[:, None], window[:, :-1].minimum(end - 1)
        allowed = self.states[MASK][rows] != 0 if self.spaces.has_mask else rows[..., None] >= 0
        continues = ~(self.terminated[episode, None] & (steps + 1 == end))
        values = self.features[rows], allowed, self.actions[steps], self.rewards[steps], continues
        return dict(zip(StepBatch._fields, (*values, window[:, :-1] < end, episode), strict=True))

    def assemble(self, fields: dict[str, Nest]) -> StepBatch:
        return StepBatch(**fields)
