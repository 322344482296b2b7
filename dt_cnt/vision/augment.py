"""Shifts, flips, label smoothing and mixup of whole batches, on the batch's device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.cnt.noise import to_device


def shift(
    images: Tensor, pad: int, generator: torch.Generator, places: Tensor, total: int
) -> Tensor:
    """Shift each image (B, C, H, W) by up to `pad` pixels, and fill the gap with black.

    Shifts are drawn for the global batch of `total` images, and these images are at `places` in it.
    """
    (count, _, height, width), device = images.shape, images.device
    if pad:
        corners = torch.randint(2 * pad + 1, (2, total), generator=generator)
        top, left = to_device(corners[:, places], device)
        crops = F.pad(images, (pad,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        images = crops[torch.arange(count, device=device), :, top, left]
    return images


def flip(images: Tensor, chosen: Tensor) -> Tensor:
    """Mirror the images (B, C, H, W) for which `chosen` (B,) is true."""
    return torch.where(to_device(chosen, images.device).view(-1, 1, 1, 1), images.flip(-1), images)


def smooth(targets: Tensor, amount: float, choices: int) -> Tensor:
    """Apply label smoothing: blend the targets with a uniform distribution over `choices`."""
    return targets * (1 - amount) + amount / choices if amount else targets


def mixup(
    images: Tensor, targets: Tensor, alpha: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Blend each example with the one before it. The batch is shuffled, so pairs are random."""
    weight = float(rng.beta(alpha, alpha))
    images = images.float()
    return images.roll(1, 0).lerp(images, weight), targets.roll(1, 0).lerp(targets, weight)
