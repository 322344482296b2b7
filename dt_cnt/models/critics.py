"""Q-networks and target networks, which every algorithm with a critic builds on."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from dt_cnt.data.spaces import Nest
from dt_cnt.models.fast import linear
from dt_cnt.models.spec import Spec

M = TypeVar("M", bound=nn.Module)


def mlp(encoder: nn.Module, width: int, layers: int, outputs: int, fast: bool) -> nn.Sequential:
    """The encoder is the first of the `layers` hidden layers."""
    network = nn.Sequential(encoder, nn.ReLU())
    for _ in range(layers - 1):
        network.extend([(linear.Linear if fast else nn.Linear)(width, width), nn.ReLU()])
    return network.append(nn.Linear(width, outputs))


def state_network(spec: Spec, outputs: int) -> nn.Sequential:
    return mlp(spec.encoder(), spec.model.width, spec.model.layers, outputs, spec.fast)


class Linears(nn.Module):
    """An ensemble of linear layers. Inputs (n, N, inputs) go through its first n layers."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear's
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        if len(x) < len(self.weight):
            return torch.baddbmm(self.bias[: len(x)], x, self.weight[: len(x)])
        return torch.baddbmm(self.bias, x, self.weight)


class Critics(nn.Module):
    """An ensemble of Q-networks. It maps states and actions to Q (count, ...)."""

    def __init__(self, spec: Spec, count: int = 2, norm: bool = False) -> None:
        """With `norm`, LayerNorm bounds the values of actions that the data lacks."""
        super().__init__()
        width, size = spec.model.width, spec.hint_size
        self.encoders = nn.ModuleList(spec.encoder() for _ in range(count))
        self.action_weight = Linears(count, size, width).weight if spec.continuous else None
        self.layers = nn.Sequential()
        for layer in range(1, spec.model.layers + 1):
            self.layers.extend([nn.LayerNorm(width, elementwise_affine=False)] if norm else [])
            outputs = width if layer < spec.model.layers else 1 if spec.continuous else size
            self.layers.extend(
                [nn.ReLU(inplace=layer > 1 and not norm), Linears(count, width, outputs)]
            )

    def _encoded(self, states: Nest, count: int | None) -> Tensor:
        return torch.stack([encoder(states) for encoder in list(self.encoders)[:count]])

    def of_each(self, states: Nest, count: int | None = None) -> Tensor:
        """Return Q (count, ..., n) of every discrete action."""
        x = self._encoded(states, count)
        return self.layers(x.flatten(1, -2)).view(*x.shape[:-1], -1)

    def forward(self, states: Nest, actions: Tensor, count: int | None = None) -> Tensor:
        """With a `count`, compute only the first so many of the networks."""
        if self.action_weight is None:
            values = self.of_each(states, count)
            return torch.take_along_dim(values, actions[None, ..., None], -1).squeeze(-1)
        x = self._encoded(states, count)
        taken = actions.flatten(0, -2).expand(len(x), -1, -1)
        rows = torch.baddbmm(x.flatten(1, -2), taken, self.action_weight[:count])
        return self.layers(rows).view(x.shape[:-1])


def frozen_copy(network: M) -> M:
    return copy.deepcopy(network).requires_grad_(False)


def follow(target: nn.Module, network: nn.Module, rate: float) -> None:
    """The soft (Polyak) update: target = (1 - rate) * target + rate * network."""
    torch._foreach_lerp_(list(target.parameters()), list(network.parameters()), rate)
    if buffers := list(target.buffers()):
        torch._foreach_copy_(buffers, list(network.buffers()))


class Dqn(nn.Module):
    """A network with a Q-value for each discrete action, and its target network."""

    def __init__(self, online: nn.Sequential) -> None:
        super().__init__()
        for layer in online.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.online, self.target = online, frozen_copy(online)

    def forward(self, states: Nest) -> Tensor:
        return self.online(states)

    def renew_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())


def taken(values: Tensor, actions: Tensor) -> Tensor:
    """Pick from quantiles (..., A, Q) those (..., Q) of the actions (...)."""
    return torch.take_along_dim(values, actions[..., None, None], -2).squeeze(-2)


@torch.no_grad()
def td_target(rewards: Tensor, discounts: Tensor, next_values: Tensor, picker: Tensor) -> Tensor:
    """Return the TD target (..., Q), given the next state's values or quantiles (..., A, Q).

    `picker` selects the next action: the same values in DQN, and the online ones in double DQN.
    """
    best = picker.mean(-1).argmax(-1)
    return rewards[..., None] + discounts[..., None] * taken(next_values, best)
