"""Making a hint: y(t) = a(t) y + s(t) z, for a target y, a noise level t and noise z."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dt_cnt.cnt.recipe import BETAS, Noise, Recipe

MIN_LEVEL = 1e-5


class Hint(NamedTuple):
    t: Tensor  # (...,) noise level, from 0 (the clean target) to 1 (pure noise)
    y: Tensor  # (..., D) noisy target y(t)


def schedule(t: Tensor, betas: tuple[float, float] = BETAS) -> tuple[Tensor, Tensor]:
    """Return a(t) and s(t) = sqrt(1 - a(t)^2), the variance-preserving schedule of diffusion."""
    beta_min, beta_max = betas
    log_a = -(t**2) * (beta_max - beta_min) / 4 - t * beta_min / 2
    return log_a.exp(), (-torch.expm1(2 * log_a)).sqrt()  # 1 - a**2 loses precision near t = 0


def add_noise(y: Tensor, t: Tensor, z: Tensor, betas: tuple[float, float]) -> Tensor:
    """Add noise z (..., D) to targets y (..., D), such as one-hot actions, at levels t (...,)."""
    a, s = schedule(t.unsqueeze(-1), betas)  # each (..., 1)
    return a * y + s * z  # CNT's noisy target: y(t) = a(t) y + s(t) z


def training_hint(
    target: Tensor,
    recipe: Recipe,
    progress: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
    one_level: bool = False,
) -> Hint | None:
    """Draw the hint for a training batch of targets (B, ..., D). The baseline gets None.

    `progress` is the fraction of training that is done, which annealing needs. With `one_level`,
    all tokens of an example share one noise level.
    """
    if not recipe.conditional:
        return None
    if not recipe.hinted:  # the only-noise control
        return pure_noise(target.shape, recipe.noise, generator, target.device)
    shape = (len(target), *[1] * (target.ndim - 2)) if one_level else target.shape[:-1]
    t = torch.empty(shape, device=generator.device if generator else target.device)
    t = t.uniform_(MIN_LEVEL, 1, generator=generator) ** recipe.level_power
    if recipe.anneal:  # the lowest level rises linearly, and is 1 from progress = anneal on
        t = (1 - (1 - t) * (1 - progress / recipe.anneal)).clamp(max=1)
    if recipe.hint_share < 1:
        hinted = torch.rand(t.shape, generator=generator, device=t.device) < recipe.hint_share
        t = t.where(hinted, 1)
    return hint_at(target, to_device(t, target.device).expand(target.shape[:-1]), recipe, generator)


def hint_at(
    target: Tensor, t: Tensor, recipe: Recipe, generator: torch.Generator | None = None
) -> Hint:
    """Return the hint for one-hot, multi-hot or soft targets (..., D) at noise levels t (...,)."""
    y = 2 * target - 1 if recipe.coding == "signed" else target
    z = draw_noise(target.shape, recipe.noise, generator, target.device)
    # a(1) is not quite 0. At t = 1 the hint must be pure noise, exactly as at inference.
    return Hint(t, torch.where(t.unsqueeze(-1) < 1, add_noise(y, t, z, recipe.betas), z))


def pure_noise(
    shape: tuple[int, ...],
    noise: Noise,
    generator: torch.Generator | None = None,
    device: torch.device | None = None,
) -> Hint:
    """Return the hint for inference, t = 1 and y = z, for targets of shape (..., D)."""
    return Hint(torch.ones(shape[:-1], device=device), draw_noise(shape, noise, generator, device))


def retargeted(hint: Hint, change: Tensor, recipe: Recipe) -> Hint:
    """Turn a hint for a real-valued target y into one for y + change, with the same t and z."""
    t = hint.t.unsqueeze(-1)
    return Hint(hint.t, hint.y + schedule(t, recipe.betas)[0].where(t < 1, 0) * change)


def corrupt(
    y: Tensor,
    t: Tensor,
    noise: Noise = "gaussian",
    *,
    generator: torch.Generator | None = None,
    betas: tuple[float, float] = BETAS,
) -> Tensor:
    """Return a(t) y + s(t) z for targets y (B, D), noise levels t (B,) from 0 to 1, and new z."""
    if y.ndim < 2 or t.shape != y.shape[:-1]:
        raise ValueError(f"expected y (B, D) and t (B,), not {tuple(y.shape)} and {tuple(t.shape)}")
    if not torch.compiler.is_compiling() and not ((t >= 0) & (t <= 1)).all():
        raise ValueError("noise levels t must lie between 0 and 1")
    return add_noise(y, t, draw_noise(y.shape, noise, generator, y.device), betas)


def draw_noise(
    shape: tuple[int, ...],
    noise: Noise,
    generator: torch.Generator | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Draw z with mean 0 and variance 1. A CPU generator gives the same z for every `device`."""
    drawn_on = generator.device if generator else device
    if noise == "gaussian":
        z = torch.randn(shape, generator=generator, device=drawn_on)
    elif noise == "laplace":  # the difference of two exponential variables
        pair = torch.empty((2, *shape), device=drawn_on).exponential_(generator=generator)
        z = (pair[0] - pair[1]) / math.sqrt(2)
    else:
        raise ValueError(f"noise must be 'gaussian' or 'laplace', not {noise!r}")
    return to_device(z, device)


def to_device(x: Tensor, device: torch.device | None) -> Tensor:
    """Copy x to a device. A copy from the CPU to a GPU uses pinned memory and does not block."""
    if device is not None and device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)
