"""The interface between the training loop and what it trains.

Offline RL implements it in training/trainer.py, and image classification in vision/trainer.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.runtime.seeds import seeded


class Trainer(ABC):
    """A model, with its optimisers, its losses and its evaluation."""

    model: nn.Module
    optimisers: dict[str, torch.optim.Optimizer]
    device: torch.device
    updates: int
    grad_clip: float | None = None
    evaluate_every: int | None = None

    def phases(self, update: int) -> Iterable[str]:
        """Return the optimisers that step in this update, in order. "a+b" steps two together."""
        return self.optimisers

    @abstractmethod
    def rate(self, update: int, phase: str) -> float:
        """Return the learning rate."""

    @abstractmethod
    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        """Yield named losses for each micro-batch. The phase minimises the sum of all."""

    def after_update(self, update: int) -> None:  # noqa: B027
        """Make any change that is not a gradient step, such as updating target networks."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Return metrics that are cheap to measure, such as the held-out loss."""

    def evaluate(self, update: int) -> tuple[dict[str, float], dict[str, Any]]:
        """Run the full evaluation. Return its metrics, and a report for result.json."""
        return {}, {}

    @abstractmethod
    def card(self, update: int) -> dict[str, Any]:
        """Return the model card: the metadata that the model file holds beside the weights."""

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs beyond the model, the optimisers and the update's number."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Use eval mode without gradients, then restore the modes and the global random state."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), seeded(device, "evaluation"):
            yield
    finally:
        for module, mode in modes:
            module.training = mode
