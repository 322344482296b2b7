"""The optimiser and its schedule."""

import math

import torch
from torch import nn

from dt_cnt.rl.settings import OptimSettings


def adamw(model: nn.Module, settings: OptimSettings) -> torch.optim.Optimizer:
    """AdamW, with weight decay on linear and convolution weights only."""
    decays = {id(m.weight) for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if id(p) in decays], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if id(p) not in decays], "weight_decay": 0.0},
    ]
    fused = all(p.is_contiguous() for p in trained)
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=fused)


def cosine_rate(update: int, updates: int, targets_per_update: int, s: OptimSettings) -> float:
    """Return the rate for an update, counted from 0: a linear warm-up, a cosine, then the floor."""
    seen = (update + 1) * targets_per_update
    if seen < s.warmup_targets:
        return s.lr * seen / s.warmup_targets
    span = max(s.decay_span * updates * targets_per_update - s.warmup_targets, 1)
    angle = math.pi * min((seen - s.warmup_targets) / span, 1)
    return s.lr * max(s.floor, (1 + math.cos(angle)) / 2)
