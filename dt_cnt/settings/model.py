"""The settings of an RL run's model. The defaults are Atari's `paper` preset."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dt_cnt.settings.algorithms import ALGORITHMS, AlgorithmFacts, facts_of
from dt_cnt.settings.common import Args, Section, builtin_or_plugin
from dt_cnt.settings.conditions import OnlyIf

MAX_PARAMETERS = 1_000_000_000
Channels = Annotated[int, Field(ge=1, le=1024)]


def _read_if(description: str, holds: Any) -> OnlyIf:
    """A plugin is given all of the model's settings, so with one, any of them may be read."""
    return OnlyIf(
        description, lambda s, data: holds(s, data) or s.plugins().keys() - {"optim.name"}
    )


SEQUENCE_MODEL = _read_if(
    "the policy is a transformer or an MLP, as with `dt`, `bc`, their chunked forms and `critic`",
    lambda s, _: s.model.is_sequence_model,
)
TRANSFORMER = _read_if(
    "the model is the transformer",
    lambda s, _: s.model.is_sequence_model and s.model.name == "transformer",
)
TIMESTEPS = _read_if("`model.timesteps` is true", lambda s, _: s.model.timesteps)
NOT_FQI = OnlyIf("the policy is not `fqi`", lambda s, _: s.model.policy != "fqi")
ATARI = OnlyIf("the command is train-atari", lambda s, _: s.family == "atari")
GYM = OnlyIf("the command is train-gym", lambda s, _: s.family == "gym")
READS_TARGET = _read_if(
    "the policy reads a target return, as `dt` and `chunked-dt` do",
    lambda s, _: s.model.algorithm.reads_target,
)
# Until the data is read, we know only that Atari has images and discrete actions, and that the
# built-in data of the other tasks has no images.
IMAGES = _read_if(
    "the observations include images",
    lambda s, data: data.get("images", s.family == "atari" or s.data.path != "builtin"),
)
CONVOLUTIONS = OnlyIf(
    "the encoder is not `objects`, as with `--encoder convolutions`",
    lambda s, _: s.model.encoder != "objects",
)
CONTINUOUS = _read_if(
    "the actions are continuous", lambda s, data: data.get("continuous", s.family != "atari")
)


class ModelSettings(Section):
    # The algorithm. If none is given, it is `chunked-bc` with the `demos` preset, `chunked-dt` with
    # `--chunk` or `--model mlp`, `fqi` for a table of logs with no environment, and otherwise `dt`.
    policy: Annotated[str, builtin_or_plugin(*ALGORITHMS)] = "dt"
    # The policy's network. `mlp` is a residual MLP, for the chunked algorithms and `critic`.
    name: Annotated[str, builtin_or_plugin("transformer", "mlp"), SEQUENCE_MODEL] = "transformer"
    args: Args = {}  # The keyword arguments for a plugin model.
    # The encoder of observations, or a plugin. On Atari, `objects` reads a frame as a few objects,
    # and `convolutions` is DQN's network. If unset, images are read by convolutions.
    encoder: Annotated[
        str | None,
        builtin_or_plugin("objects", "convolutions"),
        AfterValidator(lambda name: None if name == "convolutions" else name),
    ] = None
    encoder_args: Args = {}  # The keyword arguments for a plugin encoder.
    # The number of consecutive steps in a training sample. For a sequence model, this is the
    # context length K.
    context: int = Field(default=30, ge=1, le=1024)
    # The number of future actions that are predicted at once. With `critic`, 0 chooses it from the
    # data.
    chunk: int = Field(default=1, ge=0, le=256)
    # The number of transformer blocks, residual blocks or hidden layers.
    layers: Annotated[int, NOT_FQI] = Field(default=6, ge=1, le=96)
    # The number of attention heads. It must divide the width.
    heads: Annotated[int, TRANSFORMER] = Field(default=8, ge=1)
    # The size of a token's embedding, or of a hidden layer.
    width: int = Field(default=128, ge=1, le=4096)
    # The output channels of the image encoder's three convolutions.
    channels: Annotated[tuple[Channels, Channels, Channels], IMAGES, CONVOLUTIONS] = (32, 64, 64)
    # The number of keypoints that each image is read as. With 0, a linear layer reads the last
    # feature map instead. It needs `chunked-bc` or `chunked-dt`.
    keypoints: Annotated[int, GYM, IMAGES] = Field(default=0, ge=0, le=1024)
    # The dropout probability.
    dropout: Annotated[float, SEQUENCE_MODEL] = Field(default=0.1, ge=0, lt=1)
    # How Atari's frames are normalised. `scaled` divides them by 255. `standardised` subtracts the
    # data's mean frame and divides by 32. `by-pixel` divides instead by each pixel's std plus 10,
    # so that a small moving object, such as a ball, stands out.
    frames: Annotated[Literal["scaled", "standardised", "by-pixel"], ATARI, CONVOLUTIONS] = "scaled"
    # The activation function inside each block.
    activation: Annotated[Literal["gelu", "relu", "mish"], SEQUENCE_MODEL] = "gelu"
    # How the return-to-go R is scaled before it is embedded. `log` is sign(R) log(1 + abs(R)),
    # `thousands` is R / 1,000, and `standardised` uses the data's mean and std.
    returns: Annotated[
        Literal["raw", "log", "thousands", "standardised"], TRANSFORMER, READS_TARGET
    ] = "raw"
    # Which of the Decision Transformer's two token embeddings is used. `atari` applies tanh, and
    # adds embeddings of the position in the window and of the window's first timestep. `mujoco`
    # adds an embedding of each step's own timestep, and applies LayerNorm.
    tokens: Annotated[Literal["atari", "mujoco"], TRANSFORMER] = "atari"
    # Whether the timestep within the episode is embedded.
    timesteps: Annotated[bool, TRANSFORMER] = True
    # How the timestep is embedded. `table` learns a vector for each timestep. `line` multiplies one
    # learned vector by the timestep, which needs less data.
    clock: Annotated[Literal["table", "line"], TRANSFORMER, TIMESTEPS] = "table"
    # What the model's outputs of -1 and 1 stand for: the ends of the range of the data's actions,
    # or the bounds of the action space.
    units: Annotated[Literal["data", "bounds"], GYM] = "data"
    # Whether predicted actions pass through tanh.
    squash: Annotated[bool, SEQUENCE_MODEL, CONTINUOUS] = False
    # Whether the model also predicts a variance, so that a continuous action is sampled from a
    # Gaussian.
    gaussian: Annotated[bool, SEQUENCE_MODEL] = False
    # The number of random Fourier features that the encoder reads beside a vector observation.
    fourier: Annotated[int, GYM, NOT_FQI] = Field(default=0, ge=0, le=4096)
    # Whether a least-squares linear map predicts the action chunk first, so that the network learns
    # only the residual. It needs a chunked algorithm.
    guess: Annotated[bool, CONTINUOUS] = False
    # The mean size of the Gaussian noise that training adds to vector observations and keypoints,
    # as a multiple of their std. It needs a chunked algorithm.
    input_noise: Annotated[float, GYM] = Field(default=0.0, ge=0, le=10)

    @property
    def algorithm(self) -> AlgorithmFacts:
        return facts_of(self.policy)

    @property
    def is_sequence_model(self) -> bool:
        """Say whether the policy is the network that `name` chooses, and reads a window."""
        return self.algorithm.imitates or self.algorithm.chunked

    @model_validator(mode="after")
    def _buildable(self) -> Self:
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
        if self.keypoints and self.policy not in ("chunked-bc", "chunked-dt"):
            raise ValueError("model.keypoints is for --policy chunked-bc and chunked-dt")
        if not self.chunk and self.policy != "critic":
            raise ValueError("model.chunk must be at least 1, except with --critic")
        if self.guess and self.squash:
            raise ValueError("model.squash cannot be combined with model.guess")
        if self.width % self.heads and self.is_sequence_model and self.name != "mlp":
            raise ValueError(f"model.heads ({self.heads}) must divide model.width ({self.width})")
        if 12 * self.layers * self.width**2 > MAX_PARAMETERS:
            raise ValueError(f"its width and layers make over {MAX_PARAMETERS:,} parameters")
        return self
