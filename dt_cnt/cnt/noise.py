"""The noise schedule, and the hints that each method shows the network."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Noise = Literal["gaussian", "laplace"]
Method = Literal["baseline", "only-noise", "cnt"]

BETA_MIN, BETA_MAX = 0.2, 20.0
MIN_LEVEL = 1e-5


class Hint(NamedTuple):
    t: Tensor  # (...,) noise level, from 0 (the clean target) to 1 (pure noise)
    y: Tensor  # (..., D) noisy target


def schedule(t: Tensor) -> tuple[Tensor, Tensor]:
    """Return a(t) and s(t), the weights of the target and of the noise."""
    log_a = -(t**2) * (BETA_MAX - BETA_MIN) / 4 - t * BETA_MIN / 2
    return log_a.exp(), (-torch.expm1(2 * log_a)).sqrt()  # 1 - a**2 would cancel near t = 0


def draw(
    shape: tuple[int, ...],
    noise: Noise,
    generator: torch.Generator | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Draw noise of mean 0 and variance 1."""
    if noise == "gaussian":
        return torch.randn(shape, generator=generator, device=device)
    if noise == "laplace":
        pair = torch.empty((2, *shape), device=device).exponential_(generator=generator)
        return (pair[0] - pair[1]) / math.sqrt(2)
    raise ValueError(f"noise must be 'gaussian' or 'laplace', not {noise!r}")


def _mix(y: Tensor, t: Tensor, noise: Noise, generator: torch.Generator | None) -> Tensor:
    a, s = schedule(t.unsqueeze(-1))
    return a * y + s * draw(y.shape, noise, generator, y.device)


def corrupt(
    y: Tensor, t: Tensor, noise: Noise = "gaussian", *, generator: torch.Generator | None = None
) -> Tensor:
    """Return a(t) y + s(t) z for targets y (B, D) and noise levels t (B,) from 0 to 1."""
    if y.ndim < 2 or t.shape != y.shape[:-1]:
        raise ValueError(f"expected y (B, D) and t (B,), not {tuple(y.shape)} and {tuple(t.shape)}")
    if not torch.compiler.is_compiling() and not ((t >= 0) & (t <= 1)).all():
        raise ValueError("noise levels t must lie between 0 and 1")
    return _mix(y, t, noise, generator)


def pure_noise(
    shape: tuple[int, ...],
    noise: Noise,
    generator: torch.Generator | None = None,
    device: torch.device | None = None,
) -> Hint:
    """Return the hint for inference, t = 1 and y = z, for targets of shape (..., D)."""
    return Hint(torch.ones(shape[:-1], device=device), draw(shape, noise, generator, device))


def training_hint(
    target: Tensor, method: Method, noise: Noise, generator: torch.Generator | None = None
) -> Hint | None:
    """Return what `method` shows the network in training.

    `target` (..., D) is one-hot, multi-hot or soft, from 0 to 1; it is rescaled to -1 to 1.
    """
    if method == "baseline":
        return None
    if method == "only-noise":
        return pure_noise(target.shape, noise, generator, target.device)
    t = torch.empty(target.shape[:-1], device=target.device)
    t.uniform_(MIN_LEVEL, 1, generator=generator)
    return Hint(t, _mix(2 * target - 1, t, noise, generator))
