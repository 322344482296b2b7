"""CNT as a sampler. A network that predicts its target from a noisy copy is a denoiser."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.cnt.adapter import CntModel
from dt_cnt.cnt.noise import Hint, draw, schedule
from dt_cnt.cnt.recipe import MAX_SAMPLE_STEPS, Recipe


def denoise(guess: Callable[[Hint], Tensor], z: Tensor, steps: int, recipe: Recipe) -> Tensor:
    """Go from noise z (..., D) to a target in equal steps of t, with no fresh noise on the way."""
    levels, y = torch.linspace(1, 0, steps + 1, device=z.device), z
    weights = zip(levels, *schedule(levels, recipe.betas), strict=True)
    for (t, a, s), (_, next_a, next_s) in pairwise(weights):
        clean = guess(Hint(t.expand(y.shape[:-1]), y))
        y = next_a * clean + next_s * (y - a * clean) / s
    return y


@torch.no_grad()
def sample(
    model: nn.Module,
    *args: Any,
    steps: int = 20,
    generator: torch.Generator | None = None,
    output: Callable[[Any], Tensor] = lambda found: found,
    **kwargs: Any,
) -> Tensor:
    """Draw targets for the inputs, from a model that `add_cnt(..., targets="real")` made.

    `output` picks the prediction, (B, D) or (B, T, D), out of what the network returns.
    """
    inner = getattr(model, "_orig_mod", model)  # of torch.compile
    if not isinstance(inner, CntModel) or inner.moments is None:
        raise ValueError('sample takes a model that add_cnt made with targets="real"')
    if not 1 <= steps <= MAX_SAMPLE_STEPS:
        raise ValueError(f"steps must be from 1 to {MAX_SAMPLE_STEPS:,}, not {steps}")
    if steps > 1 and (reason := inner.recipe.cannot_sample()):
        raise ValueError(f"This model cannot sample: {reason}.")
    modes, (mean, std) = [(m, m.training) for m in inner.modules()], inner.moments()
    try:
        like = output(inner.eval()(*args, **kwargs))

        def guess(hint: Hint) -> Tensor:
            return (output(inner(*args, hint=hint, **kwargs)) - mean) / std

        z = draw(like.shape, inner.noise, generator, like.device)
        return mean + std * denoise(guess, z, steps, inner.recipe)
    finally:
        for module, mode in modes:
            module.training = mode
