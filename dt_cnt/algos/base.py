"""What an algorithm is told, and what it gives in return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dt_cnt.algos.actor import Actor
from dt_cnt.algos.spec import Spec
from dt_cnt.cnt.noise import Hint


@dataclass
class Algorithm(ABC):
    spec: Spec

    @abstractmethod
    def build(self) -> nn.Module:
        """Return a new model."""

    @abstractmethod
    def predict(
        self, model: nn.Module, call: Callable[..., Any], batch: Any, hint: Hint | None
    ) -> tuple[Tensor, Tensor]:
        """Return outputs (B, K, A) and a loss for each step (B, K). `call` runs the model."""

    @abstractmethod
    def actor(self, model: nn.Module) -> Actor:
        """Return what plays with the model."""
