"""The Atari task's settings. The defaults are the `paper` preset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from dt_cnt import config
from dt_cnt.config import Layer, OptimSettings, RunSettings, Section, Seed
from dt_cnt.data.games import canonical_game

MAX_TRANSITIONS = 100_000_000
MAX_GAMES = 10_000
MAX_PARAMETERS = 1_000_000_000
ProtocolName = Literal["data", "published"]
Channels = Annotated[int, Field(ge=1, le=1024)]


class DataSettings(Section):
    path: str | None = None  # "builtin", a store, or anything that `import` reads
    transitions: int | None = Field(default=None, ge=1, le=MAX_TRANSITIONS)
    seed: Seed = 0
    top_fraction: float = Field(default=1.0, gt=0, le=1)  # of the steps, from the best episodes
    holdout: float = Field(default=0.02, ge=0, le=0.5)  # of the episodes
    # Where the frames are kept. auto: on the GPU, or else in memory, if they take under half.
    frames: Literal["auto", "memory", "disk", "device"] = "auto"
    prefetch: bool = False  # gather the next batch in a thread, as a GPU always does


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


class EvalSettings(Section):
    episodes: int = Field(default=10, ge=0, le=MAX_GAMES)
    every: int | None = Field(default=None, ge=1)  # updates; unset, only at the end
    first_seed: Seed = 0
    targets: tuple[float, ...] = ()  # empty: the protocol's default
    protocol: ProtocolName = "published"
    max_steps: int | None = Field(default=None, ge=1)
    target_quantile: float = Field(default=1.0, ge=0, le=1)  # of the data's returns: the default
    clamp_target: bool = False  # keep the remaining target at or above the lowest in the data
    temperature: float = Field(default=1.0, gt=0)
    device: str | None = None  # to play on; unset, that of training

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else value


class AtariSettings(RunSettings):
    game: str | None = None
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    optim: OptimSettings = OptimSettings()
    eval: EvalSettings = EvalSettings()


PRESETS: dict[str, Layer] = {
    "paper": {},
    "quick": {
        "data.holdout": 0.05,
        "model.context": 8,
        "model.width": 64,
        "model.layers": 2,
        "model.heads": 4,
        "model.channels": (16, 32, 32),
        "model.dropout": 0.0,
        "model.frames": "standardised",
        "model.returns": "log",
        "model.timesteps": False,
        "cnt.width": 16,
        "cnt.scale": 0.2,
        "optim.lr": 1.5e-3,
        "optim.warmup_targets": 25_600,
        "optim.decay_span": 1.0,
        "optim.floor": 0.02,
        "train.steps": 6000,
        "train.batch_size": 16,
        "eval.protocol": "data",
        "eval.clamp_target": True,
    },
}
BUILTIN_TRANSITIONS = {"quick": 100_000, "paper": 500_000}
ALIASES = config.COMMON_ALIASES | {
    "data": "data.path",
    "transitions": "data.transitions",
    "data_seed": "data.seed",
    "top_fraction": "data.top_fraction",
    "policy": "model.policy",
    "eval_episodes": "eval.episodes",
    "eval_every": "eval.every",
    "eval_targets": "eval.targets",
}
_PACKAGE = Path(__file__).parent.parent
# The wheel carries the folder inside the package; a checkout has it at the top.
CONFIGS = next(
    p for p in (_PACKAGE / "atari_configs", _PACKAGE.parent / "atari_configs") if p.is_dir()
)


def normalise(given: Mapping[str, Any], where: str = "") -> Layer:
    layer = config.normalise(AtariSettings, given, ALIASES, where)
    if layer.get("game") is not None:
        layer["game"] = canonical_game(str(layer["game"]))
    return layer


def read_config(path: Path) -> Layer:
    if not path.exists() and (CONFIGS / path.name).is_file() and len(path.parts) == 1:
        path = CONFIGS / path.name
    return normalise(config.read_toml(path), f" in {path}")


def build(layer: Layer) -> AtariSettings:
    return config.build(AtariSettings, layer, ALIASES)


def resolve(game: str, preset: str, chosen: Layer) -> AtariSettings:
    """Apply the preset, then the game's file, then what the user chose."""
    game_file = CONFIGS / f"{game}.toml"
    game_layer = config.merged([read_config(game_file)], preset) if game_file.exists() else {}
    method = config.method_layer(chosen)
    layers = [PRESETS[preset], game_layer, method, chosen, {"game": game, "preset": preset}]
    return build(config.merged(layers, preset))
