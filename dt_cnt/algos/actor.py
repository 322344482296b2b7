"""One step of play for a batch of games, as a function of their state."""

import torch
from torch import Tensor, nn

from dt_cnt.algos.spec import Spec
from dt_cnt.errors import UserError

State = dict[str, Tensor]  # each (games, ...)


class Actor(nn.Module):
    def __init__(self, model: nn.Module, spec: Spec) -> None:
        super().__init__()
        self.model, self.spec = model, spec

    def push(self, state: State, name: str, newest: Tensor) -> Tensor:
        """Add a step to the window of that name, and return its last K steps (games, K, ...)."""
        steps = [state[name], newest[:, None]] if name in state else [newest[:, None]]
        state[name] = torch.cat(steps, 1)[:, -self.spec.model.context :]
        return state[name]


def checked(outputs: object, expected: tuple[int, ...]) -> Tensor:
    if not isinstance(outputs, Tensor) or outputs.shape != expected:
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise UserError(f"The model must return logits of shape {expected}, not {found}.")
    return outputs.float()
