"""The kinds of target: how each is shown as a hint, its loss, and the choice that outputs make."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.cnt.recipe import Recipe


@dataclass(frozen=True)
class Target(ABC):
    size: int

    @property
    def outputs(self) -> int:
        return self.size

    def coded(self, recipe: Recipe) -> Recipe:
        """Return the recipe that makes this kind's hints."""
        return recipe

    def dense(self, target: Tensor) -> Tensor:
        """Return (..., size), of which a hint is made."""
        return target.float()

    @abstractmethod
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return a loss (N,) for outputs (N, outputs)."""

    @abstractmethod
    def choose(self, outputs: Tensor) -> Tensor:
        """Return the likeliest target."""


class Classes(Target):
    """One of `size`. A target is indices (...), or soft labels (..., size)."""

    def dense(self, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return target
        return (target.unsqueeze(-1) == torch.arange(self.size, device=target.device)).float()

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(outputs, target, reduction="none")

    def choose(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)


class Labels(Target):
    """Any of `size`. A target is (..., size), of 0 and 1."""

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, target, reduction="none").sum(-1)

    def choose(self, outputs: Tensor) -> Tensor:
        return outputs > 0


@dataclass(frozen=True)
class Real(Target):
    """A vector (..., size) that has been brought to about -1 to 1."""

    squash: bool = False  # outputs go through tanh

    def coded(self, recipe: Recipe) -> Recipe:
        return replace(recipe, coding="binary")  # which leaves a target as it is

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return (self.choose(outputs) - target).square().mean(-1)

    def choose(self, outputs: Tensor) -> Tensor:
        mean = outputs[..., : self.size]
        return mean.tanh() if self.squash else mean

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Return a target from the outputs' distribution, given standard normal noise."""
        return self.choose(outputs)


class Gaussian(Real):
    """The same, with a learned variance: outputs are `size` means, then their spreads."""

    LOG_SPREAD = -5.0, 2.0  # its range

    @property
    def outputs(self) -> int:
        return 2 * self.size

    def _log_spread(self, outputs: Tensor) -> Tensor:
        low, high = self.LOG_SPREAD
        return low + (high - low) * outputs[..., self.size :].sigmoid()

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        log_spread = self._log_spread(outputs)
        z = (target - self.choose(outputs)) / log_spread.exp()
        return (z.square() / 2 + log_spread + math.log(2 * math.pi) / 2).mean(-1)

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return self.choose(outputs) + self._log_spread(outputs).exp() * noise
