"""Chunks with what a critic needs: the rewards that one earns, and the window that it leads to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.chunks import ChunkBatch, Chunks
from dt_cnt.data.spaces import Nest, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.data.transitions import final_observations, looking_ahead

MIN_EVIDENCE = 20  # timeouts, to tell from their steps' sizes that nothing was reset


class ChunkTransitionBatch(NamedTuple):
    now: ChunkBatch
    later: ChunkBatch  # its targets mean nothing
    rewards: Tensor  # (B, 1) discounted sum over the chunk
    discounts: Tensor  # (B, 1)

    @property
    def mask(self) -> Tensor:
        return self.now.mask

    @property
    def targets(self) -> Tensor:
        return self.now.targets


class ChunkTransitions(Chunks):
    """Episodes that the data shows to go on into each other count as one."""

    def __init__(
        self,
        store: Store,
        context: int,
        episodes: Sequence[int],
        chunk: int,
        discount: float,
        clip: bool,
        **options: Any,
    ) -> None:
        super().__init__(store, context, episodes, chunk, **options | {"longest": None})
        chosen = np.array(episodes, np.int64)
        finals = final_observations(self, store, chosen, self._ends)
        ends = torch.from_numpy(np.append(~self._goes_on(store, chosen, finals), True))
        self._starts, self._ends = self._starts[ends.roll(1)], self._ends[ends]
        self._finals = mapped(lambda each: each[ends], finals)
        steps = torch.arange(len(self))
        episode, terminated = (
            self._episodes(steps),
            torch.from_numpy(store.terminated[chosen])[ends],
        )
        rewards = self.rewards.clamp(-1, 1) if clip else self.rewards
        left = self._ends[episode] - steps
        self._sums, self._discounts = looking_ahead(
            rewards, left, terminated[episode], chunk, discount
        )

    def _goes_on(self, store: Store, chosen: np.ndarray, finals: Nest) -> np.ndarray:
        """Mark each episode but the last if the next one starts where it was cut."""
        possible = (np.diff(chosen) == 1) & ~store.terminated[chosen[:-1]]
        known, firsts = store.has_final[chosen[:-1]], self.observations[self._starts[1:]]
        same, unbroken = possible & known, (possible & ~known).sum() >= MIN_EVIDENCE
        for (path, final), (_, first) in zip(leaves(finals), leaves(firsts), strict=True):
            same &= (
                (final[:-1] == first).reshape(len(first), -1).all(1).numpy() if len(first) else True
            )
            if unbroken := unbroken and first.is_floating_point():
                across = (first - final[:-1])[possible & ~known].square().mean(0)
                column = dict(leaves(self.observations.columns))[path][:-1]
                within = ~torch.isin(torch.arange(1, len(column)), self._starts)
                inside = column.diff(dim=0)[within]
                unbroken = bool((across <= 4 * inside.square().mean(0)).all())
        return same | (possible & ~known & unbroken)

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        episode = self._episodes(indices)
        last = self._ends[episode] - 1
        later = super().fields((indices + self.chunk).minimum(last))
        past = indices + self.chunk > last

        def ended(steps: Tensor, finals: Tensor) -> Tensor:
            final = finals[episode].unsqueeze(1)
            if self.spaces.stack > 1:
                final = torch.cat([steps[:, -1, 1:], final], 1).unsqueeze(1)
            moved = torch.cat([steps[:, 1:], final], 1)
            return torch.where(past.view(-1, *[1] * (steps.ndim - 1)), moved, steps)

        later["states"] = mapped(ended, later["states"], self._finals)
        looked = {"rewards": self._sums[indices, None], "discounts": self._discounts[indices, None]}
        return {"now": super().fields(indices), "later": later} | looked

    def assemble(self, fields: dict[str, Nest]) -> Any:
        windows: dict[str, Any] = {name: ChunkBatch(**fields[name]) for name in ("now", "later")}
        return ChunkTransitionBatch(**fields | windows)
