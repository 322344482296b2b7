"""How well a model predicts episodes that it has not trained on. Hints are pure noise here."""

import torch
from torch import Tensor

from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.data.windows import Windows
from dt_cnt.engine.seeds import generator
from dt_cnt.rl.agent import Agent
from dt_cnt.rl.feed import Feed

STEPS = 8192
NOTICEABLE = 0.1  # change in a continuous action, in units of half its range


class HeldOut:
    def __init__(self, agent: Agent, feed: Feed, windows: Windows | None, batch_size: int) -> None:
        self.agent, self.feed, self.windows, self.batch_size = agent, feed, windows, batch_size
        self.spec = agent.algorithm.spec

    def _predict(self, windows: Windows, stream: str) -> list[Tensor]:
        """Return the choices, actions and losses of evenly spaced windows."""
        agent, cnt, context = self.agent, self.spec.cnt, self.spec.model.context
        count = max(min(STEPS, len(windows)) // context, 1)
        indices, found = torch.arange(count) * len(windows) // count, []
        noise = pure_noise((count, context, self.spec.num_actions), cnt.noise, generator(stream))
        for part in torch.arange(count).split(self.batch_size):
            batch = self.feed.batch(windows, windows.fields(indices[part].to(windows.device)))
            hint = Hint(*(x[part].to(agent.device) for x in noise)) if cnt.conditional else None
            choices, losses = agent.algorithm.held_out(agent.model, batch, hint)
            found.append([column[batch.mask] for column in (choices, batch.actions, losses)])
        return [torch.cat(pieces) for pieces in zip(*found, strict=True)]

    def figures(self) -> dict[str, float]:
        if self.windows is None:
            return {}
        choices, actions, losses = self._predict(self.windows, "held-out")
        figures = {"heldout_loss": losses.mean().item()}
        if not self.spec.continuous:
            figures["heldout_accuracy"] = (choices == actions).float().mean().item()
        return figures

    def noise_sensitivity(self) -> float:
        """Return the share of likeliest actions that differ between two draws of pure noise."""
        windows = self.feed.windows if self.windows is None else self.windows
        first, second = (self._predict(windows, name)[0] for name in ("held-out", "second draw"))
        gap = (first - second).abs()
        differ = gap.amax(-1) > NOTICEABLE if self.spec.continuous else gap > 0
        return differ.float().mean().item()
