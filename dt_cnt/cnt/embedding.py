"""The embedding of a hint, which the conditional layers read."""

import math

import torch
from torch import Tensor, nn

from dt_cnt.cnt.noise import MIN_LEVEL


def _mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.Mish(), nn.Linear(width, width), nn.Mish())


class HintEmbedding(nn.Module):
    """Map noise levels (...,) and noisy targets (..., D) to embeddings (..., 2 * width)."""

    frequencies: Tensor

    def __init__(
        self, num_targets: int, width: int = 64, features: int = 32, scale: float = 16.0
    ) -> None:
        super().__init__()
        self.size = 2 * width
        self.register_buffer("frequencies", torch.randn(features) * scale)
        self.level = _mlp(2 * features, width)
        self.target = _mlp(num_targets, width)

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        # Angles run into the thousands, so they need float32 whatever the weights' type.
        log_t = (999 * t.float().clamp(min=MIN_LEVEL)).log()
        angles = 2 * math.pi * log_t.unsqueeze(-1) * self.frequencies.float()
        fourier = torch.cat([angles.sin(), angles.cos()], dim=-1).to(self.frequencies.dtype)
        return torch.cat([self.level(fourier), self.target(y.to(fourier.dtype))], dim=-1)
