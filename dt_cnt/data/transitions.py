"""Batches for learning a value: K transitions in a row, each looking `horizon` steps ahead."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.data.store import Store
from dt_cnt.data.units import as_tensor
from dt_cnt.data.windows import Windows, padded


class TransitionBatch(NamedTuple):
    walk: Nest  # (B, K + horizon, ...): transition k leads from state k to state k + horizon
    actions: Tensor  # (B, K), or (B, K, A)
    rewards: Tensor  # (B, K) discounted sum over the horizon
    discounts: Tensor  # (B, K) weight of the next state: 0 if the task ended before it
    mask: Tensor  # (B, K) False past an episode's end

    @property
    def targets(self) -> Tensor:
        return self.actions

    @property
    def states(self) -> Nest:
        return mapped(lambda steps: steps[:, : self.mask.shape[1]], self.walk)

    @property
    def next_states(self) -> Nest:
        return mapped(lambda steps: steps[:, -self.mask.shape[1] :], self.walk)


def looking_ahead(
    rewards: Tensor, left: Tensor, terminated: Tensor, horizon: int, discount: float
) -> tuple[Tensor, Tensor]:
    """Return each step's discounted sum over the horizon, and the weight of the state after that.

    `left` counts its episode's steps from it on. A row of zeros follows both.
    """
    sums, count = torch.zeros(len(left)), len(left)
    for i in range(min(horizon, count)):
        sums[: count - i] += rewards[i:count].where(i < left[: count - i], 0).mul_(discount**i)
    weights = (discount ** left.clamp(max=horizon)).where(~(terminated & (left <= horizon)), 0)
    return padded(sums), padded(weights)


def final_observations(windows: Windows, store: Store, chosen: np.ndarray, ends: Tensor) -> Nest:
    """Return each chosen episode's. Where that is not known, the last one stands in for it."""
    found = mapped(Tensor.clone, windows.observations[ends - 1])
    if (known := store.has_final[chosen]).any():
        places = (store.has_final.cumsum() - 1)[chosen[known]]

        def fill(finals: Tensor, space: Any, stored: np.ndarray) -> None:
            finals[torch.from_numpy(known)] = as_tensor(space, stored[places])

        mapped(fill, found, windows.spaces.observation.nest, store.finals)
    return found


class Transitions(Windows):
    """Where time cut an episode, a value looks past its end, to the final observation."""

    def __init__(
        self,
        store: Store,
        context: int,
        episodes: Sequence[int],
        horizon: int = 1,
        discount: float = 0.99,
        clip: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(store, context, episodes, **options | {"longest": None})
        chosen, steps = np.array(episodes, np.int64), torch.arange(len(self))
        episode, self.horizon = self._episodes(steps), horizon
        left, terminated = self._ends[episode] - steps, torch.from_numpy(store.terminated[chosen])
        rewards = self.rewards.clamp(-1, 1) if clip else self.rewards
        self._sums, self._discounts = looking_ahead(
            rewards, left, terminated[episode], horizon, discount
        )
        self._finals = final_observations(self, store, chosen, self._ends)

    def _first(self, indices: Tensor, start: Tensor, end: Tensor) -> Tensor:
        return indices

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        before, episode = self.spaces.stack - 1, self._episodes(indices)
        walked, _ = self._rows(indices, before, self.horizon)
        beyond = (walked == len(self)) & (
            torch.arange(walked.shape[1], device=self.device) > before
        )

        def ended(steps: Tensor, finals: Tensor) -> Tensor:
            past = beyond.view(*beyond.shape, *[1] * (steps.ndim - 2))
            return torch.where(past, finals[episode].unsqueeze(1), steps)

        rows = walked[:, before : before + self.context]
        walk = mapped(ended, self.observations[walked], self._finals)
        values = walk, self.actions[rows], self._sums[rows], self._discounts[rows], rows < len(self)
        return dict(zip(TransitionBatch._fields, values, strict=True))

    def assemble(self, fields: dict[str, Nest]) -> TransitionBatch:
        return TransitionBatch(**fields | {"walk": self._stacked(fields["walk"])})
