"""Batches for action chunking: the K steps up to step t, and the H actions from t as the target."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dt_cnt.data.spaces import Nest
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Windows


class ChunkBatch(NamedTuple):
    returns_to_go: Tensor  # (B, K)
    states: Nest  # (B, K, ...)
    actions: Tensor  # (B, K), or (B, K, A)
    first_step: Tensor  # (B,) negative where the window starts before its episode
    mask: Tensor  # (B, 1) all true, since only the newest step has a target
    targets: Tensor  # (B, 1, H), or (B, 1, H, A)


class Chunks(Windows):
    """Windows are padded by repeating an episode's first step, and chunks by its last action."""

    def __init__(
        self, store: Store, context: int, episodes: Sequence[int], chunk: int, **options: Any
    ) -> None:
        super().__init__(store, context, episodes, **options)
        self.chunk = chunk

    def target_rows(self, indices: Tensor) -> Tensor:
        return indices[:, None]

    def labels(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        ahead = indices[:, None] + torch.arange(self.chunk, device=self.device)
        rows = ahead.minimum(self._ends[self._episodes(indices), None] - 1)
        return self.actions[rows].unsqueeze(1), indices[:, None] >= 0

    def fields(self, indices: Tensor) -> dict[str, Nest]:
        start = self._starts[self._episodes(indices)]
        offsets = torch.arange(1 - self.context, 1, device=self.device)
        rows = state_rows = (indices[:, None] + offsets).maximum(start[:, None])
        if (stack := self.spaces.stack) > 1:
            state_rows = rows.unsqueeze(-1) + torch.arange(1 - stack, 1, device=self.device)
            state_rows = state_rows.where(state_rows >= start[:, None, None], len(self))
        targets, mask = self.labels(indices)
        window = self.returns[rows], self.observations[state_rows], self.actions[rows]
        values = *window, indices + offsets[0] - start, mask, targets
        return dict(zip(ChunkBatch._fields, values, strict=True))

    def assemble(self, fields: dict[str, Nest]) -> ChunkBatch:
        return ChunkBatch(**fields)
