"""The collector's settings. The defaults are those of Dopamine's JAX DQN."""

from typing import Any, Literal

from pydantic import Field

from dt_cnt.config import Overlay
from dt_cnt.settings.common import Section, Seed
from dt_cnt.settings.model import Channels


class DqnSettings(Section):
    seed: Seed = 0
    num_envs: int = Field(default=8, ge=1, le=256)
    channels: tuple[Channels, Channels, Channels] = (32, 64, 64)
    hidden: int = Field(default=512, ge=1, le=8192)
    frames: Literal["scaled", "standardised"] = "scaled"
    lr: float = Field(default=6.25e-5, gt=0)
    adam_epsilon: float = Field(default=1.5e-4, gt=0)
    batch_size: int = Field(default=32, ge=1, le=8192)
    discount: float = Field(default=0.99, ge=0, le=1)
    horizon: int = Field(default=1, ge=1, le=50)  # steps of reward in a target
    # These count steps, over all emulators.
    update_period: int = Field(default=4, ge=1, le=10_000)
    target_period: int = Field(default=8000, ge=1)
    warmup: int = Field(default=20_000, ge=0)
    epsilon_decay: int = Field(default=250_000, ge=1)
    capacity: int = Field(default=1_000_000, ge=1, le=10_000_000)
    final_epsilon: float = Field(default=0.01, ge=0, le=1)
    fast: bool = True  # as `train.fast`, which also names it

    def departures(self) -> dict[str, Any]:
        """Return the settings that differ from Dopamine's, which runs one emulator."""
        dopamine = DqnSettings(num_envs=1, seed=self.seed, fast=self.fast).model_dump(mode="json")
        return {k: v for k, v in self.model_dump(mode="json").items() if v != dopamine[k]}

    def epsilon(self, step: int) -> float:
        left = min(max(1 - (step - self.warmup) / self.epsilon_decay, 0), 1)
        return self.final_epsilon + (1 - self.final_epsilon) * left


PRESETS: dict[str, Overlay] = {
    "dopamine": {},
    "quick": {
        "channels": (16, 32, 32),
        "hidden": 256,
        "frames": "standardised",
        "lr": 2.5e-4,
        "horizon": 5,
        "target_period": 1000,
        "warmup": 5000,
        "epsilon_decay": 40_000,
        "capacity": 200_000,
    },
}
