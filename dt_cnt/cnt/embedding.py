"""Embedding a hint: e = concat(MLP(Fourier features of t), MLP(y(t)))."""

import math

import torch
from torch import Tensor, nn

from dt_cnt.cnt.noise import MIN_LEVEL, schedule
from dt_cnt.cnt.recipe import BETAS, Recipe


def _mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.Mish(), nn.Linear(width, width), nn.Mish())


class HintEmbedding(nn.Module):
    """Map noise levels (...,) and noisy targets (..., D) to embeddings (..., 2 * width).

    The level is encoded by `features` random Fourier frequencies, whose std is `scale`. With `gate`
    the noisy target is first multiplied by a(t), so pure noise hardly changes the embedding.
    """

    frequencies: Tensor
    gate = False  # modules that were pickled before this option existed lack the attribute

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
        # The angles reach the thousands, so they need float32 even if the weights are bf16.
        log_t = (999 * t.float().clamp(min=MIN_LEVEL)).log()
        angles = 2 * math.pi * log_t.unsqueeze(-1) * self.frequencies.float()
        fourier = torch.cat([angles.sin(), angles.cos()], dim=-1).to(self.frequencies.dtype)
        return torch.cat([self.level(fourier), self.target(self.gated(t, y).to(fourier.dtype))], -1)


def embedding_for(recipe: Recipe, num_targets: int) -> HintEmbedding:
    sizes = recipe.width, recipe.features, recipe.scale
    return HintEmbedding(num_targets, *sizes, gate=recipe.gate, betas=recipe.betas)
