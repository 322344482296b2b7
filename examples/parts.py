"""Four plugins: a subclass of the Decision Transformer, an encoder, an optimiser and a loss."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import dt_cnt


class Forgetful(dt_cnt.DecisionTransformer):
    """--model examples.parts:Forgetful: it never sees its own past actions."""

    def tokens(
        self, returns_to_go: Tensor, features: Tensor, actions: Tensor, first_step: Tensor
    ) -> Tensor:
        return super().tokens(returns_to_go, features, torch.zeros_like(actions), first_step)


class Flat(nn.Module):
    """--encoder examples.parts:Flat: one layer over all pixels."""

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.axes = len(spec.observation_shape)
        self.linear = nn.Linear(math.prod(spec.observation_shape), spec.model.width)

    def forward(self, states: Tensor) -> Tensor:
        return self.linear(states.flatten(-self.axes) / 255)


def nesterov(model: nn.Module, lr: float, momentum: float = 0.9) -> torch.optim.Optimizer:
    """--optimiser examples.parts:nesterov --set optim.args.momentum=0.95"""
    return torch.optim.SGD(model.parameters(), lr, momentum, nesterov=True)


def smoothed(spec: Any, by: float = 0.1) -> nn.Module:
    """--loss examples.parts:smoothed --set loss.args.by=0.2"""
    return nn.CrossEntropyLoss(label_smoothing=by, reduction="none")
