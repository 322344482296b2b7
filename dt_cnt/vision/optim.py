"""The vision recipes' optimisers and schedules."""

import math

import torch
from torch import nn

from dt_cnt.cnt.norms import ConditionalScaleShift
from dt_cnt.vision.settings import OptimSettings

DROPS = (0.5, 0.8)  # shares of the run at which the `steps` schedule divides the rate by 10


def _sgd(model: nn.Module, s: OptimSettings) -> torch.optim.Optimizer:
    nesterov = s.nesterov and s.momentum > 0  # torch refuses it without momentum
    decay = s.weight_decay
    sgd = torch.optim.SGD(
        model.parameters(), s.lr, s.momentum, weight_decay=decay, nesterov=nesterov, foreach=True
    )
    norms = [m for m in model.modules() if isinstance(m, ConditionalScaleShift) and m.modulation]

    def centre_decay_on_one(*_: object) -> None:
        """SGD adds decay * gamma to the gradient, and this makes that decay * (gamma - 1).

        The layer then trains as norm(x) (1 + scale) + shift does, where one linear layer with a
        bias gives the scale and the shift.
        """
        for norm in norms:
            if norm.weight.grad is not None:
                norm.weight.grad -= decay

    if s.conditional_gamma_to_one:
        sgd.register_step_pre_hook(centre_decay_on_one)
    return sgd


def optimiser(model: nn.Module, s: OptimSettings) -> torch.optim.Optimizer:
    if s.name == "sgd":
        return _sgd(model, s)
    betas = s.momentum, 0.999
    return torch.optim.AdamW(
        model.parameters(), s.lr, betas, weight_decay=s.weight_decay, fused=True
    )


def rate(update: int, updates: int, updates_per_epoch: float, s: OptimSettings) -> float:
    """Return the rate for an update, counted from 0."""
    warmup = min(s.warmup * updates, (s.max_warmup_epochs or math.inf) * updates_per_epoch)
    if update + 1 < warmup:
        return s.lr * (update + 1) / warmup
    if s.schedule == "cosine":
        return s.lr * (1 + math.cos(math.pi * max(update - warmup, 0) / (updates - warmup))) / 2
    drops = sum(update >= share * updates for share in DROPS) if s.schedule == "steps" else 0
    return float(s.lr / 10**drops)
