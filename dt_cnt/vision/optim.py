"""The vision recipes' optimisers and schedules."""

import math

import torch
from torch import nn

from dt_cnt.vision.settings import OptimSettings

DROPS = (0.5, 0.8)  # shares of the run at which the `steps` schedule divides the rate by 10


def optimiser(model: nn.Module, s: OptimSettings) -> torch.optim.Optimizer:
    weights, decay = model.parameters(), s.weight_decay
    if s.name == "adam":
        return torch.optim.AdamW(weights, s.lr, (s.momentum, 0.999), weight_decay=decay, fused=True)
    nesterov = s.nesterov and s.momentum > 0  # torch refuses it without momentum
    return torch.optim.SGD(
        weights, s.lr, s.momentum, weight_decay=decay, nesterov=nesterov, foreach=True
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
