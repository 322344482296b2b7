"""The embedding of a hint, which the conditional layers read."""

import math

import torch
from torch import Tensor, nn

from dt_cnt.cnt.noise import MIN_LEVEL, schedule
from dt_cnt.cnt.recipe import BETAS, Recipe


def _mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.Mish(), nn.Linear(width, width), nn.Mish())


class HintEmbedding(nn.Module):
    """Map noise levels (...,) and noisy targets (..., D) to embeddings (..., 2 * width).

    With `gate` it reads a(t) y, by the schedule of `betas`, so that pure noise hardly moves it.
    """

    frequencies: Tensor
    gate = False  # for a module that was pickled without it

    def __init__(
        self,
        num_targets: int,
        width: int = 64,
        features: int = 32,
        scale: float = 16.0,
        *,
        gate: bool = False,
        betas: tuple[float, float] = BETAS,
    ) -> None:
        super().__init__()
        self.size, self.scale, self.gate, self.betas = 2 * width, scale, gate, betas
        self.register_buffer("frequencies", torch.randn(features) * scale)
        self.level = _mlp(2 * features, width)
        self.target = _mlp(num_targets, width)

    def gated(self, t: Tensor, y: Tensor) -> Tensor:
        return schedule(t.float().unsqueeze(-1), self.betas)[0] * y if self.gate else y

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        # Angles run into the thousands, so they need float32 whatever the weights' type.
        log_t = (999 * t.float().clamp(min=MIN_LEVEL)).log()
        angles = 2 * math.pi * log_t.unsqueeze(-1) * self.frequencies.float()
        fourier = torch.cat([angles.sin(), angles.cos()], dim=-1).to(self.frequencies.dtype)
        return torch.cat([self.level(fourier), self.target(self.gated(t, y).to(fourier.dtype))], -1)


def embedding_for(recipe: Recipe, num_targets: int) -> HintEmbedding:
    sizes = recipe.width, recipe.features, recipe.scale
    return HintEmbedding(num_targets, *sizes, gate=recipe.gate, betas=recipe.betas)
