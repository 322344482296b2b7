"""The vision recipes' optimisers and schedules."""

import math
from typing import Any

import torch
from torch import nn

from dt_cnt.cnt.norms import ConditionalScaleShift
from dt_cnt.engine.muon import Muon
from dt_cnt.errors import UserError
from dt_cnt.vision.settings import OptimSettings

DROPS = (0.5, 0.8)  # shares of the run at which the `steps` schedule divides the rate by 10
MUON_SECOND_BETA = 0.95  # of the Adam that goes with Muon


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


def _muon(model: nn.Module, s: OptimSettings) -> torch.optim.Optimizer:
    """Muon with weight decay for the convolutions' kernels, and Adam without it for the rest."""
    kernels = [p for p in model.parameters() if p.ndim == 4]
    if not kernels:
        raise UserError("--optimiser muon trains convolutions, and this model has none. Try adam.")
    groups: list[dict[str, Any]] = [
        {"params": kernels, "weight_decay": s.weight_decay, "muon": True},
        {"params": [p for p in model.parameters() if p.ndim != 4], "weight_decay": 0.0},
    ]
    return Muon(groups, s.lr, (s.momentum, MUON_SECOND_BETA), fused=True)


def optimiser(model: nn.Module, s: OptimSettings) -> torch.optim.Optimizer:
    if s.name == "sgd":
        return _sgd(model, s)
    if s.name == "muon":
        return _muon(model, s)
    betas = s.momentum, 0.999
    return torch.optim.AdamW(
        model.parameters(), s.lr, betas, weight_decay=s.weight_decay, fused=True
    )


def rate(update: int, updates: int, updates_per_epoch: float, s: OptimSettings) -> float:
    """Return the rate for an update, counted from 0."""
    warmup = min(s.warmup * updates, (s.max_warmup_epochs or math.inf) * updates_per_epoch)
    if update + 1 < warmup:
        return s.lr * (update + 1) / warmup
    since_warmup = max(update - warmup, 0) / (updates - warmup)
    if s.schedule == "cosine":
        return s.lr * (1 + math.cos(math.pi * since_warmup)) / 2
    if s.schedule == "linear":
        return s.lr * (1 - since_warmup)
    drops = sum(update >= share * updates for share in DROPS) if s.schedule == "steps" else 0
    return float(s.lr / 10**drops)
