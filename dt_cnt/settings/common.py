"""The settings that every task shares."""

import re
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

from dt_cnt.cnt.recipe import Recipe
from dt_cnt.config import flatten
from dt_cnt.errors import UserError

MAX_CNT_WIDTH = 8192
PLUGIN_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")  # of the user's own, as package.module:object
# The settings that can name one, and their flags.
PLUGIN_FLAGS = {
    "model.policy": "--policy",
    "model.name": "--model",
    "model.encoder": "--encoder",
    "optim.name": "--optimiser",
    "loss.name": "--loss",
}
Args = dict[str, JsonValue]  # what such a part is built with
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]


class Section(BaseModel):
    open_sections: ClassVar[tuple[str, ...]] = ()  # whose keys are checked by whoever reads them
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",  # an argument for someone else's code may be infinite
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


def stock_or_own(*stock: str) -> AfterValidator:
    def check(name: str | None) -> str | None:
        if name is not None and name not in stock and not PLUGIN_NAME.fullmatch(name):
            raise ValueError(f"it should be {' or '.join([*stock, 'package.module:factory'])}")
        return name

    return AfterValidator(check)


class LossSettings(Section):
    name: Annotated[str | None, stock_or_own()] = None  # unset: the target's usual loss
    args: Args = {}


class Compute(Section):
    """How a model is computed. A model file keeps these, so that it plays as it was trained."""

    fast: bool = True  # use the accelerators of nn/fast
    # These two are for a GPU.
    tf32: Literal["none", "convolutions", "all"] = "convolutions"  # products with 10-bit mantissas
    deterministic: bool = False  # only kernels that repeat exactly, so that resuming does

    @property
    def compute(self) -> "Compute":
        return Compute(**self.model_dump(include=set(Compute.model_fields)))


class TrainSettings(Compute):
    seed: Seed = 0
    steps: int | None = Field(default=None, ge=1, le=10**9)  # updates; unset, `epochs` decides
    epochs: float = Field(default=5.0, gt=0, le=10**6)
    batch_size: int = Field(default=128, ge=1, le=65_536)
    micro_batch: int | None = Field(default=None, ge=1)  # unset: what suits the device
    device: str = "auto"
    threads: int | None = Field(default=None, ge=1, le=1024)
    bf16: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    init_from: str | None = Field(default=None, min_length=1)  # a run whose weights it starts from
    wandb: bool = False
    tensorboard: bool = False
    keep_every: int | None = Field(default=None, ge=1)  # updates between the models that are kept
    log_every: int = Field(default=50, ge=1)
    validate_every: int = Field(default=500, ge=1)
    checkpoint_every: int | None = Field(default=None, ge=1)  # updates; unset, once a minute

    @model_validator(mode="after")
    def _one_graph(self) -> Self:
        if self.cuda_graphs and self.micro_batch:
            raise ValueError("train.cuda_graphs cannot be combined with train.micro_batch")
        return self


class RunSettings(Section):
    """What the settings of every task have."""

    name: Name | None = None  # the run's label in reports
    preset: Literal["quick", "paper"] | None = None
    cnt: Recipe = Recipe()
    train: TrainSettings = TrainSettings()
    loss: LossSettings = LossSettings()

    def plugins(self) -> dict[str, str]:
        """Return the settings that name a part of the user's own."""
        values = flatten(self.model_dump())
        named = {key: values[key] for key in PLUGIN_FLAGS if ":" in str(values.get(key))}
        for owner, flag in PLUGIN_FLAGS.items():
            prefix = (
                f"{owner.removesuffix('name') if owner.endswith('.name') else owner + '_'}args."
            )
            if owner not in named and (given := [key for key in values if key.startswith(prefix)]):
                raise UserError(f"{given[0]} is for a part of your own, but {flag} names none.")
        return named

    @field_validator("cnt")
    @classmethod
    def _buildable(cls, cnt: Recipe) -> Recipe:
        if cnt.width > MAX_CNT_WIDTH:
            raise ValueError(f"width must be at most {MAX_CNT_WIDTH:,}, not {cnt.width:,}")
        return cnt


# The names that flags, config files and Python callers may use for the commonest settings.
COMMON_ALIASES = {
    "method": "cnt.method",
    "noise": "cnt.noise",
    **{key: f"train.{key}" for key in ("steps", "batch_size", "seed", "checkpoint_every")},
    **{key: f"train.{key}" for key in ("device", "wandb", "tensorboard")},
    **{key: f"train.{key}" for key in ("init_from", "keep_every")},
    "model": "model.name",
    "optimiser": "optim.name",
    "loss": "loss.name",
}
