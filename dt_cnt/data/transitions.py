"""Batches for Q-learning: runs of K transitions, each looking `horizon` steps ahead."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.spaces import Nest
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Windows


class Runs(NamedTuple):
    states: Nest  # (B, K + horizon, ...): transition k leads from state k to state k + horizon
    actions: Tensor  # (B, K)
    rewards: Tensor  # (B, K) discounted sum over the horizon
    discounts: Tensor  # (B, K) weight of the later state: 0 if the episode ended before it
    mask: Tensor  # (B, K) False past an episode's end, and where a cut one lacks the later state


class Transitions(Windows):
    def __init__(
        self,
        store: Store,
        context: int,
        episodes: Sequence[int],
        horizon: int,
        discount: float,
        clip: bool,
        **options: Any,
    ) -> None:
        super().__init__(store, context, episodes, **options)
        self.horizon, weights = horizon, discount ** np.arange(horizon)
        rewards = store.rewards.clip(-1, 1) if clip else store.rewards
        sums = (np.correlate(np.pad(rewards[s], (0, horizon - 1)), weights) for s in self._spans)
        self._rewards = self._column(torch.tensor(one).float() for one in sums)
        going = [torch.arange(n) + horizon < n for n in store.lengths[episodes]]
        self._discounts = self._column(steps * discount**horizon for steps in going)
        ended = store.terminated[episodes].tolist()
        self._usable = self._column(a | b for a, b in zip(going, ended, strict=True))

    def _first(self, indices: Tensor, start: Tensor, end: Tensor) -> Tensor:
        return indices

    def labels(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        rows, _ = self._rows(indices)
        return self._actions[rows], self._usable[rows]

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        states = self._take(self._rows(indices, self.spaces.stack - 1, self.horizon)[0])
        rows, _ = self._rows(indices)
        columns = self._actions, self._rewards, self._discounts, self._usable
        return dict(zip(Runs._fields, [states, *(c[rows] for c in columns)], strict=True))

    def assemble(self, fields: dict[str, Nest]) -> Runs:
        return Runs(**self._stacked(fields))
