"""Batches for TD learning: K consecutive n-step transitions, where n is the `horizon`."""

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
    walk: Nest  # (B, K + horizon, ...) states: transition k goes from state k to k + horizon
    actions: Tensor  # (B, K), or (B, K, A)
    rewards: Tensor  # (B, K) discounted sum over the horizon
    discounts: Tensor  # (B, K) weight of the next state's value: 0 after a termination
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


def n_step_returns(
    windows: Windows, terminated: Tensor, horizon: int, discount: float, clip: bool
) -> tuple[Tensor, Tensor]:
    """Return each step's discounted n-step reward, and the discount on the value after it.

    `terminated` has a row for each episode. Both results are padded with a row of zeros.
    """
    steps, count = torch.arange(len(windows)), len(windows)
    episode, sums = windows._episodes(steps), torch.zeros(count)
    left = windows._ends[episode] - steps  # in the episode, counting this step
    rewards = windows.rewards.clamp(-1, 1) if clip else windows.rewards
    for i in range(min(horizon, count)):
        sums[: count - i] += rewards[i:count].where(i < left[: count - i], 0).mul_(discount**i)
    terminal = terminated[episode] & (left <= horizon)
    return padded(sums), padded((discount ** left.clamp(max=horizon)).where(~terminal, 0))


def final_observations(windows: Windows, store: Store, chosen: np.ndarray, ends: Tensor) -> Nest:
    """Return each chosen episode's final observation, or its last one if that is not stored."""
    result = mapped(Tensor.clone, windows.observations[ends - 1])
    if (known := store.has_final[chosen]).any():
        rows = (store.has_final.cumsum() - 1)[chosen[known]]

        def fill(finals: Tensor, space: Any, stored: np.ndarray) -> None:
            finals[torch.from_numpy(known)] = as_tensor(space, stored[rows])

        mapped(fill, result, windows.spaces.observation.nest, store.finals)
    return result


class Transitions(Windows):
    """Windows of transitions. A truncated episode bootstraps from its final observation."""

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
        chosen, self.horizon = np.array(episodes, np.int64), horizon
        terminated = torch.from_numpy(store.terminated[chosen])
        self._sums, self._discounts = n_step_returns(self, terminated, horizon, discount, clip)
        self._finals = final_observations(self, store, chosen, self._ends)

    def _first(self, indices: Tensor, start: Tensor, end: Tensor) -> Tensor:
        return indices  # a window is never moved back to stay inside its episode

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        before, episode = self.spaces.stack - 1, self._episodes(indices)
        walked, _ = self._rows(indices, before, self.horizon)
        positions = torch.arange(walked.shape[1], device=self.device)
        beyond = (walked == len(self)) & (positions > before)  # past the episode's end

        def with_final(steps: Tensor, finals: Tensor) -> Tensor:
            past = beyond.view(*beyond.shape, *[1] * (steps.ndim - 2))
            return torch.where(past, finals[episode].unsqueeze(1), steps)

        rows = walked[:, before : before + self.context]
        walk = mapped(with_final, self.observations[walked], self._finals)
        values = walk, self.actions[rows], self._sums[rows], self._discounts[rows], rows < len(self)
        return dict(zip(TransitionBatch._fields, values, strict=True))

    def assemble(self, fields: dict[str, Nest]) -> TransitionBatch:
        return TransitionBatch(**fields | {"walk": self._stacked(fields["walk"])})
