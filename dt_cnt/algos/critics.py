"""Networks of values, and their targets. Every algorithm with a critic builds from these."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from dt_cnt.algos.spec import Spec
from dt_cnt.data.spaces import Nest
from dt_cnt.nn.fast import linear

M = TypeVar("M", bound=nn.Module)


def mlp(encoder: nn.Module, width: int, layers: int, outputs: int, fast: bool) -> nn.Sequential:
    """The encoder is the first of the `layers` hidden layers."""
    network = nn.Sequential(encoder, nn.ReLU())
    for _ in range(layers - 1):
        network.extend([(linear.Linear if fast else nn.Linear)(width, width), nn.ReLU()])
    return network.append(nn.Linear(width, outputs))


def state_network(spec: Spec, outputs: int) -> nn.Sequential:
    return mlp(spec.encoder(), spec.model.width, spec.model.layers, outputs, spec.fast)


class Critic(nn.Module):
    """Q (...) of states and actions."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        s, self.encoder = spec.model, spec.encoder()
        self.action_layer = nn.Linear(spec.num_actions, s.width, False) if spec.continuous else None
        outputs = 1 if spec.continuous else spec.num_actions
        self.rest = mlp(nn.Identity(), s.width, s.layers, outputs, spec.fast)

    def forward(self, states: Nest, actions: Tensor) -> Tensor:
        if self.action_layer is None:
            return self.rest(self.encoder(states)).gather(-1, actions.unsqueeze(-1)).squeeze(-1)
        return self.rest(self.encoder(states) + self.action_layer(actions)).squeeze(-1)


class Critics(nn.ModuleList):
    """Several that learn side by side. They give Q (count, ...)."""

    def __init__(self, spec: Spec, count: int = 2) -> None:
        super().__init__(Critic(spec) for _ in range(count))

    def forward(self, states: Nest, actions: Tensor) -> Tensor:
        return torch.stack([critic(states, actions) for critic in self])


def frozen_copy(network: M) -> M:
    return copy.deepcopy(network).requires_grad_(False)


def follow(target: nn.Module, network: nn.Module, rate: float) -> None:
    """Move a target network that share of the way to the one that learns."""
    torch._foreach_lerp_(list(target.parameters()), list(network.parameters()), rate)
    for ours, theirs in zip(target.buffers(), network.buffers(), strict=True):
        ours.copy_(theirs)


class Dqn(nn.Module):
    """A value for each discrete action, and its target network."""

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
    """Return what the taken action should be worth (..., Q), by the next state's (..., A, Q).

    The best action of `picker` counts there: the same values in DQN, the online ones in double DQN.
    """
    best = picker.mean(-1).argmax(-1)
    return rewards[..., None] + discounts[..., None] * taken(next_values, best)
