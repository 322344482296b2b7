"""The optimiser and its schedule."""

import math
from typing import Any

import torch
from torch import nn

from dt_cnt.engine import plugins
from dt_cnt.engine.muon import Muon
from dt_cnt.settings.rl import OptimSettings

MIN_MUON_SIDE = 16  # thinner matrices, such as a head, do better with AdamW


def built_in_optimiser(model: nn.Module, settings: OptimSettings) -> torch.optim.Optimizer:
    """AdamW or Muon, with weight decay on linear and convolution weights only."""
    decays = {id(m.weight) for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    trained = [p for p in model.parameters() if p.requires_grad]
    muon = settings.name == "muon"
    hidden = {
        id(p)
        for p in trained
        if muon and id(p) in decays and min(p.flatten(1).shape) >= MIN_MUON_SIDE
    }

    def group(ids: set[int], decay: float) -> dict[str, Any]:
        return {"params": [p for p in trained if id(p) in ids], "weight_decay": decay}

    groups = [
        group(decays - hidden, settings.weight_decay),
        group(set(map(id, trained)) - decays, 0.0),
        *([group(hidden, settings.weight_decay) | {"muon": True}] if muon else []),
    ]
    fused = all(p.is_contiguous() for p in trained)
    kind = Muon if muon else torch.optim.AdamW
    return kind(groups, settings.lr, settings.betas, settings.eps, fused=fused)


def optimiser_for(
    trained: nn.Module | torch.optim.Optimizer, settings: OptimSettings
) -> torch.optim.Optimizer:
    if isinstance(trained, torch.optim.Optimizer):
        return plugins.scheduled(trained, settings.lr)
    return plugins.build_optimiser(settings, trained) or built_in_optimiser(trained, settings)


def cosine_rate(update: int, updates: int, targets_per_update: int, s: OptimSettings) -> float:
    """Return the rate for an update, counted from 0: a linear warm-up, a cosine, then the floor."""
    seen = (update + 1) * targets_per_update
    if seen < s.warmup_targets:
        return s.lr * seen / s.warmup_targets
    span = max(s.decay_span * updates * targets_per_update - s.warmup_targets, 1)
    angle = math.pi * min((seen - s.warmup_targets) / span, 1)
    return s.lr * max(s.floor, (1 + math.cos(angle)) / 2)
