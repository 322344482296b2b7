"""The collector's settings. The defaults are those of Dopamine's JAX DQN."""

from typing import Any, Literal

from pydantic import Field

from dt_cnt.config import Overlay
from dt_cnt.settings.common import Section, Seed
from dt_cnt.settings.model import Channels


class DqnSettings(Section):
    seed: Seed = 0  # The seed of the weights, the emulators and the exploration.
    num_envs: int = Field(default=8, ge=1, le=256)  # Emulators that are stepped together.
    # Whether the emulators run during each update. Actions then come from the weights before it.
    overlap: bool = False
    encoder: Literal["convolutions", "objects"] = "convolutions"  # The same as `model.encoder`.
    channels: tuple[Channels, Channels, Channels] = (32, 64, 64)  # Of the three convolutions.
    hidden: int = Field(default=512, ge=1, le=4096)  # The width of the hidden layer.
    frames: Literal["scaled", "standardised"] = "scaled"  # The same as `model.frames`.
    lr: float = Field(default=6.25e-5, gt=0)  # Adam's learning rate.
    # The rate falls linearly, to this fraction of `lr` at the last step.
    final_lr: float = Field(default=1.0, ge=0, le=1)
    adam_epsilon: float = Field(default=1.5e-4, gt=0)  # Adam's epsilon.
    batch_size: int = Field(default=32, ge=1, le=8192)  # Transitions in each update.
    discount: float = Field(default=0.99, ge=0, le=1)  # The discount for one step.
    horizon: int = Field(default=1, ge=1, le=50)  # The n of the n-step TD target.
    dueling: bool = False  # The same as `dqn.dueling`.
    huber: bool = False  # The same as `dqn.huber`.
    # Whether TD targets treat the loss of a life as terminal. The logged episodes are whole games.
    terminal_on_life_loss: bool = False
    update_period: int = Field(default=4, ge=1, le=10_000)  # Steps, of all emulators, per update.
    target_period: int = Field(default=8000, ge=1)  # Steps between copies to the target network.
    warmup: int = Field(default=20_000, ge=0)  # Steps of random play before the first update.
    epsilon_decay: int = Field(default=250_000, ge=1)  # Steps over which epsilon then falls.
    capacity: int = Field(default=1_000_000, ge=1, le=10_000_000)  # Steps in the replay buffer.
    final_epsilon: float = Field(default=0.01, ge=0, le=1)  # The exploration rate in the end.
    fast: bool = True  # Use the CPU accelerators. `train.fast` is another name for this.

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
        "num_envs": 16,
        "overlap": True,
        "encoder": "objects",
        "hidden": 128,
        "lr": 1e-3,
        "final_lr": 0.1,
        "adam_epsilon": 1e-5,
        "batch_size": 64,
        "horizon": 5,
        "dueling": True,
        "huber": True,
        "terminal_on_life_loss": True,
        "update_period": 16,
        "target_period": 1600,
        "warmup": 4800,
        "epsilon_decay": 25_000,
        "capacity": 200_000,
    },
}
