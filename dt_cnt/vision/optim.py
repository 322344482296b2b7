"""The built-in optimisers for vision, and the learning-rate schedules."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.norms import ConditionalScaleShift, Modulation
from dt_cnt.engine.muon import Muon
from dt_cnt.errors import UserError
from dt_cnt.vision.settings import OptimSettings

DROPS = (0.5, 0.8)  # the `steps` schedule divides the rate by 10 at these shares of the run
MUON_SECOND_BETA = 0.95  # Adam's beta2, for the weights that Muon leaves to Adam
# The most classes, and the widest hint embedding, that Muon's Adam trains at its full rate.
FULL_RATE_CLASSES, FULL_RATE_WIDTH = 10, 16


def _sgd(model: nn.Module, config: OptimSettings) -> torch.optim.Optimizer:
    lr, momentum, decay = config.lr, config.momentum, config.weight_decay
    nesterov = config.nesterov and momentum > 0  # torch refuses it without momentum
    sgd = torch.optim.SGD(
        model.parameters(), lr, momentum, weight_decay=decay, nesterov=nesterov, foreach=True
    )
    norms = [m for m in model.modules() if isinstance(m, ConditionalScaleShift) and m.modulation]

    def centre_decay_on_one(*_: object) -> None:
        """Turn SGD's term decay * gamma into decay * (gamma - 1), as in norm(x) (1 + scale)."""
        for norm in norms:
            if norm.weight.grad is not None:
                norm.weight.grad -= decay

    if config.conditional_gamma_to_one:
        sgd.register_step_pre_hook(centre_decay_on_one)
    return sgd


def _hint_rate_factors(model: nn.Module) -> dict[Tensor, float]:
    """Return a factor on the learning rate for each weight matrix that carries the hint.

    Adam moves every weight by about the rate, so one step moves a layer's output in proportion to
    its number of inputs. At Muon's rate, a layer that reads 100 classes ends far below zero, where
    Mish is flat, and the network never learns to read the hint. Biases keep the full rate.
    """
    factors: dict[Tensor, float] = {}
    modulations = [layer.weight for layer in model.modules() if isinstance(layer, Modulation)]
    for embedding in (layer for layer in model.modules() if isinstance(layer, HintEmbedding)):
        label_weight = embedding.target.get_parameter("0.weight")
        width, classes = label_weight.shape
        matrices = [weight for weight in embedding.parameters() if weight.ndim == 2]
        factors |= dict.fromkeys(matrices + modulations, FULL_RATE_WIDTH / width)
        factors[label_weight] = FULL_RATE_CLASSES / classes
    return factors


def _muon(model: nn.Module, config: OptimSettings) -> torch.optim.Optimizer:
    """Use Muon with weight decay for convolution kernels, and Adam without it for the rest."""
    kernels = [p for p in model.parameters() if p.ndim == 4]
    if not kernels:
        raise UserError("--optimiser muon trains convolutions, and this model has none. Try adam.")
    factors, by_factor = _hint_rate_factors(model), defaultdict(list)
    for weight in (p for p in model.parameters() if p.ndim != 4):
        by_factor[min(factors.get(weight, 1), 1)].append(weight)
    groups: list[dict[str, Any]] = [
        {"params": kernels, "weight_decay": config.weight_decay, "muon": True},
        *({"params": by_factor[f], "weight_decay": 0.0, "lr_factor": f} for f in by_factor),
    ]
    return Muon(groups, config.lr, (config.momentum, MUON_SECOND_BETA), fused=True)


def optimiser(model: nn.Module, config: OptimSettings) -> torch.optim.Optimizer:
    if config.name == "sgd":
        return _sgd(model, config)
    if config.name == "muon":
        return _muon(model, config)
    betas, decay = (config.momentum, 0.999), config.weight_decay
    return torch.optim.AdamW(model.parameters(), config.lr, betas, weight_decay=decay, fused=True)


def rate(update: int, updates: int, updates_per_epoch: float, config: OptimSettings) -> float:
    """Return the learning rate for an update. Updates are counted from 0."""
    peak = config.lr * math.sqrt(min((config.full_rate_steps or updates) / updates, 1))
    longest_warmup = (config.max_warmup_epochs or math.inf) * updates_per_epoch
    warmup = min(config.warmup * updates, longest_warmup)
    if update + 1 < warmup:
        return peak * (update + 1) / warmup
    since_warmup = max(update - warmup, 0) / (updates - warmup)
    if config.schedule == "cosine":
        return peak * (1 + math.cos(math.pi * since_warmup)) / 2
    if config.schedule == "linear":
        return peak * (1 - since_warmup)
    drops = sum(update >= share * updates for share in DROPS) if config.schedule == "steps" else 0
    return float(peak / 10**drops)
