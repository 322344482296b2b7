"""CNT as a sampler. A network that predicts its target from a noisy copy is a denoiser."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.cnt.adapter import CntModel
from dt_cnt.cnt.noise import Hint, draw_noise, schedule
from dt_cnt.cnt.recipe import MAX_SAMPLE_STEPS, Recipe


def denoise(guess: Callable[[Hint], Tensor], z: Tensor, steps: int, recipe: Recipe) -> Tensor:
    """Turn noise z (..., D) into a target by DDIM. `guess` predicts a target from a hint."""
    levels, y = torch.linspace(1, 0, steps + 1, device=z.device), z
    weights = zip(levels, *schedule(levels, recipe.betas), strict=True)
    for (t, a, s), (_, next_a, next_s) in pairwise(weights):
        clean = guess(Hint(t.expand(y.shape[:-1]), y))
        y = next_a * clean + next_s * (y - a * clean) / s  # (y - a * clean) / s estimates z
    return y


@torch.no_grad()
def sample(
    model: nn.Module,
    *args: Any,
    steps: int = 20,
    generator: torch.Generator | None = None,
    output: Callable[[Any], Tensor] = lambda outputs: outputs,
    **kwargs: Any,
) -> Tensor:
    """Draw targets for the inputs, from a model that `add_cnt(..., targets="real")` made.

    `args` and `kwargs` go to the network, and `steps` is the number of denoising steps. `output`
    picks the prediction, (B, D) or (B, T, D), out of what the network returns.
    """
    cnt_model = getattr(model, "_orig_mod", model)  # undo torch.compile
    if not isinstance(cnt_model, CntModel) or cnt_model.moments is None:
        raise ValueError('sample takes a model that add_cnt made with targets="real"')
    if not 1 <= steps <= MAX_SAMPLE_STEPS:
        raise ValueError(f"steps must be from 1 to {MAX_SAMPLE_STEPS:,}, not {steps}")
    if steps > 1 and (reason := cnt_model.recipe.cannot_sample()):
        raise ValueError(f"This model cannot sample: {reason}.")
    modes, (mean, std) = [(m, m.training) for m in cnt_model.modules()], cnt_model.moments()
    try:
        prediction = output(cnt_model.eval()(*args, **kwargs))  # only for its shape and device

        def guess(hint: Hint) -> Tensor:
            return (output(cnt_model(*args, hint=hint, **kwargs)) - mean) / std

        z = draw_noise(prediction.shape, cnt_model.noise, generator, prediction.device)
        return mean + std * denoise(guess, z, steps, cnt_model.recipe)
    finally:
        for module, mode in modes:
            module.training = mode
