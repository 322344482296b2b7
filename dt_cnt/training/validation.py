"""Validation on held-out episodes. Hints are pure noise here, as they are in a rollout."""

from typing import NamedTuple

import torch
from torch import Tensor

from dt_cnt.agent import Agent
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.data.windows import Windows
from dt_cnt.runtime.seeds import generator
from dt_cnt.training.batch_loader import BatchLoader

STEPS = 8192  # the most that are predicted
NOTICEABLE = 0.1  # a continuous action differs if it moves by this share of half its range


class Predictions(NamedTuple):
    """Each has a row for each step. Actions are (N, H) or (N, H, A), in the model's units."""

    choices: Tensor
    targets: Tensor
    losses: Tensor
    previous: Tensor  # the action before, with an H of 1
    has_previous: Tensor


class Validator:
    def __init__(
        self, agent: Agent, loader: BatchLoader, windows: Windows | None, batch_size: int
    ) -> None:
        self.agent, self.loader, self.windows, self.batch_size = agent, loader, windows, batch_size
        self.spec = agent.algorithm.spec

    def _predict(self, windows: Windows, stream: str) -> Predictions:
        """Predict evenly spaced windows, with the noise of the named random stream."""
        agent, spec, device = self.agent, self.spec, self.agent.device
        scored = 1 if spec.model.algorithm.chunked else spec.model.context
        count = max(min(STEPS, len(windows)) // scored, 1)
        indices, found = torch.arange(count) * len(windows) // count, []
        noise = pure_noise((count, scored, spec.hint_size), spec.cnt.noise, generator(stream))
        for part in torch.arange(count).split(self.batch_size):
            chosen = indices[part].to(windows.device)
            batch = self.loader.batch(windows, windows.fields(chosen))
            hint = Hint(*(x[part].to(device) for x in noise)) if spec.cnt.conditional else None
            choices, losses = agent.algorithm.held_out(agent.model, batch, hint)
            previous, exists = (x.to(device) for x in windows.previous_actions(chosen))
            chunks = (
                x if spec.model.algorithm.chunked else x.unsqueeze(2)
                for x in (choices, batch.targets)
            )
            columns = *chunks, losses, self.loader.coded(previous, device).unsqueeze(2), exists
            found.append([column[batch.mask] for column in columns])
        return Predictions(*(torch.cat(pieces) for pieces in zip(*found, strict=True)))

    def figures(self) -> dict[str, float]:
        if self.windows is None:
            return {}
        found = self._predict(self.windows, "held-out")
        figures = {"heldout_loss": found.losses.mean().item()}
        if not self.spec.continuous:
            figures["heldout_accuracy"] = (found.choices == found.targets).float().mean().item()
        return figures

    def errors(self, steps: int) -> dict[str, float]:
        """Return the error over a chunk's first steps, and that of repeating the action before.

        It is the root mean square in the action's own units, or the share of wrong choices.
        """
        if self.windows is None or not (p := self._predict(self.windows, "held-out"))[4].any():
            return {}

        def error(guesses: Tensor) -> float:
            guessed, real = (x[p.has_previous, :steps] for x in (guesses, p.targets))
            if not self.spec.continuous:
                return (guessed != real).float().mean().item()
            unit = torch.tensor(self.spec.action_range[1], device=real.device)
            return ((guessed - real) * unit).square().mean().sqrt().item()

        return {"heldout_error": error(p.choices), "repeating_error": error(p.previous)}

    def noise_sensitivity(self) -> float:
        """Return the share of likeliest actions that differ between two draws of pure noise."""
        windows = self.loader.windows if self.windows is None else self.windows
        first, second = (self._predict(windows, name)[0] for name in ("held-out", "second draw"))
        gap = (first - second).abs()
        differ = gap.amax(-1) > NOTICEABLE if self.spec.continuous else gap > 0
        return differ.float().mean().item()
