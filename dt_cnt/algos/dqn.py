"""Q-learning, as the collector's DQN and CQL share it."""

import copy

import torch
from torch import Tensor, nn

from dt_cnt.data.spaces import Nest


class QNetworks(nn.Module):
    """The network that learns, and the copy that gives its goals."""

    def __init__(self, encoder: nn.Module, width: int, layers: int, outputs: int) -> None:
        super().__init__()
        self.online = nn.Sequential(encoder, nn.ReLU())
        for _ in range(layers - 1):
            self.online.extend([nn.Linear(width, width), nn.ReLU()])
        self.online.append(nn.Linear(width, outputs))
        for layer in self.online.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, states: Nest) -> Tensor:
        return self.online(states)

    def renew_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())


def taken(values: Tensor, actions: Tensor) -> Tensor:
    """Pick from quantiles (..., A, Q) those (..., Q) of the actions (...)."""
    return torch.take_along_dim(values, actions[..., None, None], -2).squeeze(-2)


@torch.no_grad()
def goal(rewards: Tensor, discounts: Tensor, later: Tensor, judge: Tensor) -> Tensor:
    """Return what the taken action should be worth (..., Q).

    `later` (..., A, Q) is the target network's view of the later state. `judge` picks the action
    there: the same values in DQN, and the online network's in double DQN.
    """
    return rewards[..., None] + discounts[..., None] * taken(later, judge.mean(-1).argmax(-1))
