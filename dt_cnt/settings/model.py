"""The settings of the models. The defaults are Atari's `paper` preset."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dt_cnt.settings.algorithms import ALGORITHMS, AlgorithmFacts, facts_of
from dt_cnt.settings.common import Args, Section, stock_or_own

MAX_PARAMETERS = 1_000_000_000
Channels = Annotated[int, Field(ge=1, le=1024)]


class ModelSettings(Section):
    policy: Annotated[str, stock_or_own(*ALGORITHMS)] = "dt"
    name: Annotated[str, stock_or_own("transformer", "mlp")] = "transformer"
    args: Args = {}
    encoder: Annotated[str | None, stock_or_own()] = None
    encoder_args: Args = {}
    context: int = Field(default=30, ge=1, le=1024)  # steps of a window, or transitions in a row
    chunk: int = Field(
        default=1, ge=0, le=256
    )  # actions that are predicted at once; 0 suits the data
    layers: int = Field(default=6, ge=1, le=96)
    heads: int = Field(default=8, ge=1)
    width: int = Field(default=128, ge=1, le=4096)
    channels: tuple[Channels, Channels, Channels] = (32, 64, 64)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    # scaled: x / 255. standardised: (x - the mean frame) / 32. by-pixel: the same over that pixel's
    # standard deviation + 10, so that what is seldom there, such as a ball, stands out.
    frames: Literal["scaled", "standardised", "by-pixel"] = "scaled"
    activation: Literal["gelu", "relu", "mish"] = "gelu"
    # log: the signed logarithm of 1 + the return-to-go. standardised: by the data.
    returns: Literal["raw", "log", "thousands", "standardised"] = "raw"
    # As the Decision Transformer has them there. atari: tanh, a vector for each place in the
    # window, and the time of its first step. mujoco: each step's own time, and LayerNorm.
    tokens: Literal["atari", "mujoco"] = "atari"
    timesteps: bool = True  # embed the episode time
    # table: a learned vector for each time. line: one vector times the time, which needs less data.
    clock: Literal["table", "line"] = "table"
    # What a continuous action's -1 and 1 stand for: the ends of the data's, or the space's bounds.
    units: Literal["data", "bounds"] = "data"
    squash: bool = False  # outputs go through tanh
    gaussian: bool = False  # learn a variance too, and draw from it in play
    fourier: int = Field(default=0, ge=0, le=4096)  # waves over each vector, read beside it
    guess: bool = False  # a linear map guesses a continuous chunk, and the network learns the rest
    input_noise: float = Field(default=0.0, ge=0, le=10)  # on vectors, in their spreads

    @property
    def algorithm(self) -> AlgorithmFacts:
        return facts_of(self.policy)

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        imitates = self.algorithm.imitates or self.algorithm.chunked
        chunked_only = {
            "--chunk": self.chunk > 1,
            "--model mlp": self.name == "mlp",
            "model.guess": self.guess,
            "model.input_noise": self.input_noise > 0,
        }
        for setting, is_set in chunked_only.items():
            if is_set and not self.algorithm.chunked:
                raise ValueError(
                    f"{setting} is for --policy chunked-dt, chunked-bc and critic, "
                    f"not {self.policy}"
                )
        if not self.chunk and self.policy != "critic":
            raise ValueError("model.chunk must be at least 1, except with --critic")
        if self.guess and self.squash:
            raise ValueError("model.squash cannot be combined with model.guess")
        if self.width % self.heads and imitates and self.name != "mlp":
            raise ValueError(f"model.heads ({self.heads}) must divide model.width ({self.width})")
        if 12 * self.layers * self.width**2 > MAX_PARAMETERS:
            raise ValueError(f"its width and layers make over {MAX_PARAMETERS:,} parameters")
        return self
