"""All that building a model takes."""

from dataclasses import dataclass

from torch import nn

from dt_cnt.algos.settings import ModelSettings
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.cnt.targets import Classes
from dt_cnt.nn.encoders import FrameEncoder


@dataclass(frozen=True)
class Spec:
    num_actions: int
    model: ModelSettings
    cnt: Recipe
    max_timestep: int = 0  # of the longest episode that it trains on

    @property
    def target(self) -> Classes:
        return Classes(self.num_actions)

    def encoder(self) -> nn.Module:
        """Return a new encoder, from states (B, K, ...) to features (B, K, model.width)."""
        s = self.model
        return FrameEncoder(s.channels, s.width, s.frames == "standardised")
