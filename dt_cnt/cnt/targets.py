"""The kinds of target: how each is shown as a hint, its loss, and the choice that outputs make."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Classes:
    """One of `size`. A target is indices (...), or soft labels (..., size)."""

    size: int

    def dense(self, target: Tensor) -> Tensor:
        """Return (..., size), from 0 to 1, of which a hint is made."""
        if target.is_floating_point():
            return target
        return (target.unsqueeze(-1) == torch.arange(self.size, device=target.device)).float()

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return a loss (N,) for outputs (N, size)."""
        return F.cross_entropy(outputs, target, reduction="none")

    def choose(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)


class Labels(Classes):
    """Any of `size`. A target is (..., size), of 0 and 1."""

    def dense(self, target: Tensor) -> Tensor:
        return target.float()

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, target, reduction="none").sum(-1)

    def choose(self, outputs: Tensor) -> Tensor:
        return outputs > 0
