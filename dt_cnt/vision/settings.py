"""The vision task's settings. The defaults are the paper's common recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.settings.common import (
    COMMON_ALIASES,
    Args,
    Fraction,
    RunSettings,
    Section,
    Seed,
    stock_or_own,
)

TaskName = Literal[
    "shapes",
    "hard-shapes",
    "sort-of-clevr",
    "cifar10",
    "cifar100",
    "tiny-imagenet",
    "imagenet",
    "fashion-mnist",
    "folder",
]
SHAPES = ("shapes", "hard-shapes")
GENERATED = (*SHAPES, "sort-of-clevr")
RESNETS = ("resnet18", "resnet9")
MAX_GENERATED = 1_000_000
MAX_PARAMETERS = 1_000_000_000
Share = Annotated[float, Field(ge=0, le=1)]


class DataSettings(Section):
    path: str | None = None
    seed: Seed = 0  # of the generated tasks, the holdout, the subset and the wrong labels
    # How many to generate. Of files, how many to keep, at random, after the holdout.
    train_images: int | None = Field(default=None, ge=4, le=MAX_GENERATED)
    test_images: int | None = Field(default=None, ge=4, le=MAX_GENERATED)  # generated tasks
    label_noise: Share = 0.0  # of the training labels are replaced by wrong ones, once
    holdout: float = Field(default=0.0, ge=0, le=0.5)  # test on this share of the training images
    size: int = Field(default=224, ge=16, le=1024)  # ImageNet and folders are cropped to this
    workers: int | None = Field(default=None, ge=1, le=256)  # that read them; unset, one a core
    flip: bool = True
    alternate_flips: bool = False  # an image is mirrored in every other epoch, and not by chance
    pad: int = Field(default=4, ge=0, le=64)  # pixels by which a small image may be shifted
    pad_min_epochs: float = Field(default=0.0, ge=0)  # a shorter run shifts no image
    mixup: float = Field(default=0.0, ge=0, le=100)  # alpha; 0 turns it off
    label_smoothing: Fraction = 0.0  # in the loss; a hint is made from the label as it was


class ModelSettings(Section):
    name: Annotated[str, stock_or_own(*RESNETS, "fastnet", "caffenet", "vit")] = "resnet18"
    args: Args = {}
    activation: Literal["mish", "relu", "gelu"] = "mish"
    dropout: Fraction = 0.1
    fast_dropout: bool = False  # a ResNet's masks come from nn/fast: the same rate, other draws
    # The convolutional networks.
    channels: int = Field(default=64, ge=1, le=512)  # of the first stage
    norm: Literal["batch", "group", "none"] = "batch"
    stem: Literal["plain", "stride2", "stride3", "imagenet"] = "plain"
    pool: Literal["average", "flatten"] = "average"
    # A ResNet ends in a norm and one linear layer, or in an MLP with no norm before it.
    head: Literal["linear", "mlp"] = "linear"
    hint_at_head: bool = False  # a ResNet's head also reads the hint's embedding
    # The transformer.
    patch: int = Field(default=15, ge=1, le=1024)
    width: int = Field(default=256, ge=1, le=4096)
    hidden: int = Field(default=512, ge=1, le=16_384)
    layers: int = Field(default=4, ge=1, le=96)
    heads: int = Field(default=4, ge=1)

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.heads ({self.heads}) must divide model.width ({self.width})")
        if self.layers * self.width * (4 * self.width + 2 * self.hidden) > MAX_PARAMETERS:
            raise ValueError(f"its width and layers make over {MAX_PARAMETERS:,} parameters")
        if self.hint_at_head and self.name not in RESNETS:
            raise ValueError(f"model.hint_at_head is for the ResNets, not for {self.name}")
        return self


class OptimSettings(Section):
    name: Annotated[str, stock_or_own("sgd", "adam", "muon")] = "sgd"
    args: Args = {}
    lr: float = Field(default=0.1, gt=0)
    momentum: Fraction = 0.9  # Adam's first beta
    nesterov: bool = False  # for SGD
    weight_decay: float = Field(default=1e-4, ge=0)
    conditional_gamma_to_one: bool = False  # SGD decays a conditional norm's gamma to 1, not 0
    grad_clip: float | None = Field(default=None, gt=0)
    # `steps` divides the rate by 10 at 50% and at 80% of the run.
    schedule: Literal["steps", "cosine", "linear", "constant"] = "steps"
    warmup: Fraction = 0.0  # share of the run
    max_warmup_epochs: float | None = Field(default=None, gt=0)


class EvalSettings(Section):
    levels: tuple[Share, ...] = (0.1, 0.25, 0.5, 0.75)  # of the hinted accuracies
    examples: int = Field(default=1000, ge=1)  # measured during training; all are at the end
    mirror: bool = False  # a prediction averages the logits of an image and of its mirror image


class VisionSettings(RunSettings):
    task: TaskName = "shapes"
    preset: Literal["quick", "paper"] = "quick"
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    optim: OptimSettings = OptimSettings()
    eval: EvalSettings = EvalSettings()


SCHEMA = VisionSettings
OF_THE_DATA = (  # so they belong to no arm of a report
    *("task", "data.seed", "data.holdout", "data.size"),
    *("data.train_images", "data.test_images", "data.label_noise"),
)
ALIASES = COMMON_ALIASES | {
    "data": "data.path",
    "channels": "model.channels",
    "epochs": "train.epochs",
}


def normalise(given: Mapping[str, Any], where: str = "") -> Overlay:
    return config.normalise(VisionSettings, given, ALIASES, where)


def read_config(path: Path) -> Overlay:
    return normalise(config.read_toml(path), f" in {path}")


def build(layer: Overlay) -> VisionSettings:
    return config.build(VisionSettings, layer, ALIASES)
