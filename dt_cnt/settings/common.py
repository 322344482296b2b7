"""The settings that every task shares."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dt_cnt import config
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.errors import UserError
from dt_cnt.settings.conditions import OnlyIf

MAX_CNT_WIDTH = 8192
CAMERA_SIZE = 96  # by default, the pixels on the longer side of a camera's frames, once imported
PLUGIN_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")  # package.module:object
# The settings that can name a plugin, and their flags.
PLUGIN_FLAGS = {
    "model.policy": "--policy",
    "model.name": "--model",
    "model.encoder": "--encoder",
    "optim.name": "--optimiser",
    "loss.name": "--loss",
}
Args = dict[str, JsonValue]  # keyword arguments, as for a plugin
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]


class Section(BaseModel):
    """A group of settings. The comment above each field is its entry in docs/settings.md."""

    # The sections whose keys are checked elsewhere, each with the condition on which it applies.
    open_sections: ClassVar[dict[str, OnlyIf]] = {}
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",  # a plugin's argument may be infinite
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_none(cls, value: Any, info: ValidationInfo) -> Any:
        """TOML has no null, so "none" unsets a number. Where "none" is a choice, it stays one."""
        if value is not None and not (isinstance(value, str) and value == "none"):
            return value
        allowed = get_args(cls.model_fields[str(info.field_name)].annotation)
        if "none" in allowed:
            return "none"
        return None if int in allowed or float in allowed else value


def builtin_or_plugin(*builtin: str) -> AfterValidator:
    """Accept one of the built-in names, or a plugin's MODULE:OBJECT."""
    return AfterValidator(partial(_check_choice, builtin))


def _check_choice(builtin: tuple[str, ...], name: str | None) -> str | None:
    if name is not None and name not in builtin and not PLUGIN_NAME.fullmatch(name):
        raise ValueError(f"it should be {' or '.join([*builtin, 'package.module:factory'])}")
    return name


class LossSettings(Section):
    # A plugin loss. If unset, it is cross-entropy for classes and discrete actions, and the squared
    # error for continuous actions.
    name: Annotated[str | None, builtin_or_plugin()] = None
    args: Args = {}  # The keyword arguments for a plugin loss.


class Compute(Section):
    """How a model is computed. A model file keeps these, so that it runs as it did in training."""

    # Whether to use the faster implementations of some layers, in `dt_cnt/models/fast/`.
    fast: bool = True
    # Which products a GPU may compute in TF32, which has a 10-bit mantissa.
    tf32: Literal["none", "convolutions", "all"] = "convolutions"
    # Whether a GPU uses only deterministic kernels, so that a resumed run matches an unbroken one.
    deterministic: bool = False

    @property
    def compute(self) -> "Compute":
        return Compute(**self.model_dump(include=set(Compute.model_fields)))


class TrainSettings(Compute):
    # The seed of the initial weights, the batches and the noise. It does not change the data set.
    seed: Seed = 0
    # The number of updates. If unset, `train.epochs` decides the run's length.
    steps: int | None = Field(default=None, ge=1, le=10**9)
    # The number of passes over the data, where `train.steps` is unset. Giving it unsets the
    # preset's `train.steps`.
    epochs: float = Field(default=5.0, gt=0, le=10**6)
    # The number of samples in an update, summed over all processes.
    batch_size: int = Field(default=128, ge=1, le=65_536)
    # The number of samples in one forward pass. Gradients are accumulated over the whole batch. If
    # unset, it is chosen to suit the device.
    micro_batch: int | None = Field(default=None, ge=1)
    # The device to train on: `cpu`, `cuda`, `cuda:N`, or `auto`, which takes a GPU if there is one.
    device: str = "auto"
    # The number of CPU threads. If unset, a new run takes torch's default, and a resumed run takes
    # the number that it started with.
    threads: int | None = Field(default=None, ge=1, le=1024)
    bf16: bool = False  # Whether the forward pass runs in bfloat16, under autocast.
    compile: bool = False  # Whether the forward pass is compiled with `torch.compile`.
    # Whether updates are replayed as CUDA graphs. This needs one process, and one optimiser.
    cuda_graphs: bool = False
    # A run folder or a model file. The new run starts from its weights and its network's shape.
    init_from: str | None = Field(default=None, min_length=1)
    wandb: bool = False  # Whether to also log to Weights & Biases.
    tensorboard: bool = False  # Whether to also log for TensorBoard, in the run folder.
    # The number of updates between the copies of the model that are kept in `models/`. If unset,
    # only the latest model is kept.
    keep_every: int | None = Field(default=None, ge=1)
    # The number of updates between lines of `metrics.jsonl`.
    log_every: int = Field(default=50, ge=1)
    # The number of updates between measurements on held-out data.
    validate_every: int = Field(default=500, ge=1)
    # The number of updates between checkpoints. If unset, one is written every minute.
    checkpoint_every: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _one_graph(self) -> Self:
        if self.cuda_graphs and self.micro_batch:
            raise ValueError("train.cuda_graphs cannot be combined with train.micro_batch")
        return self


WITH_CNT = OnlyIf("the method is not `baseline`", lambda s, _: s.cnt.conditional, ("method",))


class RunSettings(Section):
    """The settings that every task has."""

    family: ClassVar[str]  # the task's name: "atari", "gym" or "vision"
    data_keys: ClassVar[tuple[str, ...]]  # they choose the data, and are no part of a method
    # The flags' names for the commonest settings. Config files and Python calls may use them too.
    aliases: ClassVar[dict[str, str]] = {
        "method": "cnt.method",
        "noise": "cnt.noise",
        **{key: f"train.{key}" for key in ("steps", "batch_size", "seed", "checkpoint_every")},
        **{key: f"train.{key}" for key in ("device", "wandb", "tensorboard")},
        **{key: f"train.{key}" for key in ("init_from", "keep_every")},
        "model": "model.name",
        "optimiser": "optim.name",
        "loss": "loss.name",
    }

    name: Name | None = None  # The run's label in reports.
    # The preset: `quick` takes minutes on a CPU, and `paper` is the published recipe. If unset,
    # it is `paper` for Atari's DQN replay data, and otherwise `quick`.
    preset: Literal["quick", "paper"] | None = None
    # Whether to accept settings that the run would ignore. A study always does, since its runs
    # share their settings.
    allow_unused: bool = False
    cnt: Annotated[Recipe, WITH_CNT] = Recipe()
    train: TrainSettings = TrainSettings()
    loss: LossSettings = LossSettings()

    @classmethod
    def normalise(cls, given: Mapping[str, Any], where: str = "") -> config.Overlay:
        """Turn flag names and nested tables into dotted keys, and refuse unknown ones."""
        return config.normalise(cls, given, where)

    @classmethod
    def read(cls, source: Mapping[str, Any] | str | Path) -> config.Overlay:
        """Return the user's settings, from a mapping or from a TOML file."""
        if not isinstance(source, str | Path):
            return cls.normalise(source)
        return cls.normalise(config.read_toml(Path(source)), f" in {source}")

    def plugins(self) -> dict[str, str]:
        """Return the settings that name a plugin. Refuse arguments that have no plugin."""
        values = config.flatten(self.model_dump())
        named = {key: values[key] for key in PLUGIN_FLAGS if ":" in str(values.get(key))}
        for key, flag in PLUGIN_FLAGS.items():
            # The arguments of `model.name` are `model.args`, and so on.
            prefix = f"{key}_args.".replace(".name_", ".")
            arguments = [name for name in values if name.startswith(prefix)]
            if arguments and key not in named:
                raise UserError(f"{arguments[0]} is for a plugin, but {flag} names none.")
        return named

    @field_validator("cnt")
    @classmethod
    def _buildable(cls, cnt: Recipe) -> Recipe:
        if cnt.width > MAX_CNT_WIDTH:
            raise ValueError(f"width must be at most {MAX_CNT_WIDTH:,}, not {cnt.width:,}")
        return cnt
