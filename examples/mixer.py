"""A vision network as a plugin. With --cnt, its LayerNorms become conditional.

dt-cnt train-vision --task fashion-mnist --model examples.mixer:Mixer --method cnt-plus
"""

from typing import Any

from torch import Tensor, nn


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class Mixer(nn.Module):
    """One block of an MLP-Mixer (Tolstikhin et al. 2021)."""

    def __init__(self, spec: Any, width: int = 64, patch: int = 4) -> None:
        super().__init__()
        channels, size, _ = spec.observation_shape
        self.patches = nn.Conv2d(channels, width, patch, patch)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.across, self.within = mlp((size // patch) ** 2), mlp(width)
        self.head = nn.Linear(width, spec.num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """Return logits (B, classes) for standardised images (B, C, H, W)."""
        x = self.patches(images).flatten(2).mT  # (B, patches, width)
        x = x + self.across(self.norms[0](x).mT).mT
        x = x + self.within(self.norms[1](x))
        return self.head(self.norms[2](x).mean(1))
