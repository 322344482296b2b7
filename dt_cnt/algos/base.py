"""What an algorithm gives the task. To add one, subclass this and list it in `rl/agent.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from dt_cnt.algos.actor import Actor, Style
from dt_cnt.algos.spec import Spec
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Windows

Loss = Callable[[Tensor, Tensor], Tensor]  # outputs (N, A) and targets (N, ...) to losses (N,)


class Algorithm(ABC):
    def __init__(self, spec: Spec, loss: Loss | None = None) -> None:
        self.spec, self.loss = spec, loss or spec.target.loss

    @abstractmethod
    def build(self) -> nn.Module:
        """Return a new model."""

    def windows(self, store: Store, episodes: Sequence[int], on_disk: bool | None) -> Windows:
        """Return what its batches are drawn from."""
        context, spaces = self.spec.model.context, self.spec.spaces
        return Windows(store, context, episodes, on_disk=on_disk, spaces=spaces)

    def before_update(self, model: nn.Module, update: int) -> None:  # noqa: B027
        """Change the model in any way but by its gradients."""

    @abstractmethod
    def predict(
        self, model: nn.Module, call: Callable[..., Any], batch: Any, hint: Hint | None
    ) -> tuple[Tensor, Tensor]:
        """Return outputs (B, K, A) and a loss for each step (B, K). `call` runs the model."""

    @abstractmethod
    def actor(self, model: nn.Module, style: Style) -> Actor:
        """Return what plays with the model."""
