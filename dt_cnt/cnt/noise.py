"""The noise schedule, and the hints that each method shows the network."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dt_cnt.cnt.recipe import BETAS, Noise, Recipe

MIN_LEVEL = 1e-5


class Hint(NamedTuple):
    t: Tensor  # (...,) noise level, from 0 (the clean target) to 1 (pure noise)
    y: Tensor  # (..., D) noisy target


def schedule(t: Tensor, betas: tuple[float, float] = BETAS) -> tuple[Tensor, Tensor]:
    """Return a(t) and s(t), the weights of the target and of the noise."""
    log_a = -(t**2) * (betas[1] - betas[0]) / 4 - t * betas[0] / 2
    return log_a.exp(), (-torch.expm1(2 * log_a)).sqrt()  # 1 - a**2 would cancel near t = 0


def draw(
    shape: tuple[int, ...],
    noise: Noise,
    generator: torch.Generator | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Draw noise of mean 0 and variance 1.

    It is drawn where the generator is, so one on the CPU gives the same draws for every device.
    """
    where = generator.device if generator else device
    if noise == "gaussian":
        z = torch.randn(shape, generator=generator, device=where)
    elif noise == "laplace":
        pair = torch.empty((2, *shape), device=where).exponential_(generator=generator)
        z = (pair[0] - pair[1]) / math.sqrt(2)
    else:
        raise ValueError(f"noise must be 'gaussian' or 'laplace', not {noise!r}")
    return send(z, device)


def send(drawn: Tensor, device: torch.device | None) -> Tensor:
    """Copy to a device. From the CPU to a GPU, that goes through pinned memory and never waits."""
    if device is not None and device.type == "cuda" and drawn.is_cpu:
        return drawn.pin_memory().to(device, non_blocking=True)
    return drawn.to(device)


def _mix(y: Tensor, t: Tensor, z: Tensor, betas: tuple[float, float]) -> Tensor:
    a, s = schedule(t.unsqueeze(-1), betas)
    return a * y + s * z


def corrupt(
    y: Tensor,
    t: Tensor,
    noise: Noise = "gaussian",
    *,
    generator: torch.Generator | None = None,
    betas: tuple[float, float] = BETAS,
) -> Tensor:
    """Return a(t) y + s(t) z for targets y (B, D) and noise levels t (B,) from 0 to 1."""
    if y.ndim < 2 or t.shape != y.shape[:-1]:
        raise ValueError(f"expected y (B, D) and t (B,), not {tuple(y.shape)} and {tuple(t.shape)}")
    if not torch.compiler.is_compiling() and not ((t >= 0) & (t <= 1)).all():
        raise ValueError("noise levels t must lie between 0 and 1")
    return _mix(y, t, draw(y.shape, noise, generator, y.device), betas)


def pure_noise(
    shape: tuple[int, ...],
    noise: Noise,
    generator: torch.Generator | None = None,
    device: torch.device | None = None,
) -> Hint:
    """Return the hint for inference, t = 1 and y = z, for targets of shape (..., D)."""
    return Hint(torch.ones(shape[:-1], device=device), draw(shape, noise, generator, device))


def hint_at(
    target: Tensor, t: Tensor, recipe: Recipe, generator: torch.Generator | None = None
) -> Hint:
    """Return the hint at levels t (...,) for a target (..., D) that runs from 0 to 1.

    At t = 1 it is pure noise, as at inference, however much the schedule would leave there.
    """
    clean = 2 * target - 1 if recipe.coding == "signed" else target
    z = draw(target.shape, recipe.noise, generator, target.device)
    return Hint(t, torch.where(t.unsqueeze(-1) < 1, _mix(clean, t, z, recipe.betas), z))


def retargeted(hint: Hint, change: Tensor, recipe: Recipe) -> Hint:
    """Return the hint that the same levels and noise give of a real target that has so changed."""
    t = hint.t.unsqueeze(-1)
    return Hint(hint.t, hint.y + schedule(t, recipe.betas)[0].where(t < 1, 0) * change)


def training_hint(
    target: Tensor,
    recipe: Recipe,
    progress: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
    one_level: bool = False,
) -> Hint | None:
    """Return what the network is shown when the share `progress` of training is done.

    `target` (B, ..., D) is one-hot, multi-hot or soft. With `one_level`, an example's tokens
    share their t.
    """
    if not recipe.conditional:
        return None
    if not recipe.hinted:
        return pure_noise(target.shape, recipe.noise, generator, target.device)
    shape = (len(target), *[1] * (target.ndim - 2)) if one_level else target.shape[:-1]
    t = torch.empty(shape, device=generator.device if generator else target.device)
    t = t.uniform_(MIN_LEVEL, 1, generator=generator) ** recipe.level_power
    if recipe.anneal:
        t = (1 - (1 - t) * (1 - progress / recipe.anneal)).clamp(max=1)
    if recipe.hint_share < 1:
        hinted = torch.rand(t.shape, generator=generator, device=t.device) < recipe.hint_share
        t = t.where(hinted, 1)
    return hint_at(target, send(t, target.device).expand(target.shape[:-1]), recipe, generator)
