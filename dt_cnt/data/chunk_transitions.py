"""Batches for a critic over action chunks: each chunk's reward, and the window that follows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.chunks import ChunkBatch, Chunks
from dt_cnt.data.spaces import Nest, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.data.transitions import final_observations, n_step_returns

MIN_TIMEOUTS = 20  # needed to conclude, from how little the state moves, that they reset nothing


class ChunkTransitionBatch(NamedTuple):
    now: ChunkBatch
    later: ChunkBatch  # the window H steps later. Its targets are not used
    rewards: Tensor  # (B, 1) discounted sum over the chunk
    discounts: Tensor  # (B, 1) weight of the later state's value: 0 after a termination

    @property
    def mask(self) -> Tensor:
        return self.now.mask

    @property
    def targets(self) -> Tensor:
        return self.now.targets


class ChunkTransitions(Chunks):
    """Chunk transitions. Consecutive episodes that are really one trajectory are joined."""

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
        is_end = torch.from_numpy(np.append(~self._continues(store, chosen, finals), True))
        self._starts, self._ends = self._starts[is_end.roll(1)], self._ends[is_end]
        self._finals = mapped(lambda column: column[is_end], finals)
        terminated = torch.from_numpy(store.terminated[chosen])[is_end]
        self._sums, self._discounts = n_step_returns(self, terminated, chunk, discount, clip)

    def _continues(self, store: Store, chosen: np.ndarray, finals: Nest) -> np.ndarray:
        """For each episode but the last, return whether the next one continues it without a reset.

        It does if it starts at the final observation. Where that is unknown, it does if the state
        moves across such boundaries by at most twice its usual step, in root mean square.
        """
        possible = (np.diff(chosen) == 1) & ~store.terminated[chosen[:-1]]
        known, firsts = store.has_final[chosen[:-1]], self.observations[self._starts[1:]]
        same, smooth = possible & known, (possible & ~known).sum() >= MIN_TIMEOUTS
        for (path, final), (_, first) in zip(leaves(finals), leaves(firsts), strict=True):
            if len(first):
                same &= (final[:-1] == first).reshape(len(first), -1).all(1).numpy()
            if smooth := smooth and first.is_floating_point():
                across = (first - final[:-1])[possible & ~known].square().mean(0)
                column = dict(leaves(self.observations.columns))[path][:-1]
                within = ~torch.isin(torch.arange(1, len(column)), self._starts)
                smooth = bool((across <= 4 * column.diff(dim=0)[within].square().mean(0)).all())
        return same | (possible & ~known & smooth)

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        episode = self._episodes(indices)
        last = self._ends[episode] - 1
        later = super().fields((indices + self.chunk).minimum(last))
        past = indices + self.chunk > last  # then the later window ends at the final observation

        def with_final(steps: Tensor, finals: Tensor) -> Tensor:
            final = finals[episode].unsqueeze(1)
            if self.spaces.stack > 1:
                final = torch.cat([steps[:, -1, 1:], final], 1).unsqueeze(1)
            moved = torch.cat([steps[:, 1:], final], 1)
            return torch.where(past.view(-1, *[1] * (steps.ndim - 1)), moved, steps)

        later["states"] = mapped(with_final, later["states"], self._finals)
        n_step = {"rewards": self._sums[indices, None], "discounts": self._discounts[indices, None]}
        return {"now": super().fields(indices), "later": later} | n_step

    def assemble(self, fields: dict[str, Nest]) -> Any:
        windows: dict[str, Any] = {name: ChunkBatch(**fields[name]) for name in ("now", "later")}
        return ChunkTransitionBatch(**fields | windows)
