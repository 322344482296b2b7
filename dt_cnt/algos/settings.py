"""The settings of the models. The defaults are Atari's `paper` preset."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dt_cnt.config import Section

MAX_PARAMETERS = 1_000_000_000
Channels = Annotated[int, Field(ge=1, le=1024)]


class ModelSettings(Section):
    policy: Literal["dt", "bc"] = "dt"
    context: int = Field(default=30, ge=1, le=1024)
    layers: int = Field(default=6, ge=1, le=96)
    heads: int = Field(default=8, ge=1)
    width: int = Field(default=128, ge=1, le=4096)
    channels: tuple[Channels, Channels, Channels] = (32, 64, 64)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    frames: Literal["scaled", "standardised"] = "scaled"  # x / 255, or (x - the mean frame) / 32
    returns: Literal["raw", "log"] = "raw"  # log: the signed logarithm of 1 + the return-to-go
    timesteps: bool = True  # a learned vector for the episode time of a window's first step

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.heads ({self.heads}) must divide model.width ({self.width})")
        if 12 * self.layers * self.width**2 > MAX_PARAMETERS:
            raise ValueError(f"its width and layers make over {MAX_PARAMETERS:,} parameters")
        return self
