"""The types of target that a network can predict, each with its encoding and its loss."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.cnt.recipe import Recipe


@dataclass(frozen=True)
class Target(ABC):
    size: int  # the number of classes, or the length of a vector

    @property
    def outputs(self) -> int:  # the width of the network's last layer
        return self.size

    def coded(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the `coding` that this type of target needs."""
        return recipe

    def dense(self, target: Tensor) -> Tensor:
        """Return the target as the float vectors (..., size) to which noise is added."""
        return target.float()

    @abstractmethod
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return each example's loss (N,), given the network's outputs (N, outputs)."""

    @abstractmethod
    def choose(self, outputs: Tensor) -> Tensor:
        """Return the most likely target, given the network's outputs."""


class Classes(Target):
    """One of `size` classes. A target is class indices (...), or soft labels (..., size)."""

    def dense(self, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return target
        return (target.unsqueeze(-1) == torch.arange(self.size, device=target.device)).float()

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(outputs, target, reduction="none")

    def choose(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)


class Labels(Target):
    """`size` independent binary labels. A target is multi-hot (..., size)."""

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, target, reduction="none").sum(-1)

    def choose(self, outputs: Tensor) -> Tensor:
        return outputs > 0


@dataclass(frozen=True)
class Real(Target):
    """A real vector (..., size), such as a continuous action, scaled to about [-1, 1]."""

    squash: bool = False  # outputs go through tanh

    def coded(self, recipe: Recipe) -> Recipe:
        return replace(recipe, coding="binary")  # "signed" would rescale it to 2 * target - 1

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return (self.choose(outputs) - target).square().mean(-1)

    def choose(self, outputs: Tensor) -> Tensor:
        mean = outputs[..., : self.size]
        return mean.tanh() if self.squash else mean

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Sample a target, given standard normal noise. Without a learned std, this is the mean."""
        return self.choose(outputs)


class Gaussian(Real):
    """A real vector with a Gaussian head, which outputs `size` means and then `size` log stds."""

    LOG_STD_RANGE = -5.0, 2.0

    @property
    def outputs(self) -> int:
        return 2 * self.size

    def _log_std(self, outputs: Tensor) -> Tensor:
        low, high = self.LOG_STD_RANGE
        return low + (high - low) * outputs[..., self.size :].sigmoid()

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        log_std = self._log_std(outputs)
        z = (target - self.choose(outputs)) / log_std.exp()
        return (z.square() / 2 + log_std + math.log(2 * math.pi) / 2).mean(-1)

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return self.choose(outputs) + self._log_std(outputs).exp() * noise
