"""The vision task's settings. The comment above each field is its entry in docs/settings.md."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dt_cnt.settings.common import (
    Args,
    Fraction,
    RunSettings,
    Section,
    Seed,
    builtin_or_plugin,
)
from dt_cnt.settings.conditions import OnlyIf

GeneratedTask = Literal["shapes", "hard-shapes", "sort-of-clevr"]
InMemoryTask = Literal["cifar10", "cifar100", "tiny-imagenet", "fashion-mnist"]
TaskName = Literal[GeneratedTask, InMemoryTask, "imagenet", "folder"]
SHAPES = ("shapes", "hard-shapes")
GENERATED = (*SHAPES, "sort-of-clevr")
STREAMED = ("imagenet", "folder")  # their images stay on disk, and are read for each batch
RESNETS = ("resnet18", "resnet9")
CONVNETS = (*RESNETS, "fastnet", "caffenet")
MAX_GENERATED = 1_000_000
MAX_PARAMETERS = 1_000_000_000
Share = Annotated[float, Field(ge=0, le=1)]

ON_DISK = OnlyIf("the task is not generated", lambda s, _: s.task not in GENERATED)
IF_GENERATED = OnlyIf("the task is generated", lambda s, _: s.task in GENERATED)
IF_STREAMED = OnlyIf("the task is `imagenet` or `folder`", lambda s, _: s.task in STREAMED)
IN_MEMORY = OnlyIf("the task is not `imagenet` or `folder`", lambda s, _: s.task not in STREAMED)
FLIPPING = OnlyIf("`data.flip` is true", lambda s, _: s.data.flip)
BUILT_IN = OnlyIf("the model is a built-in one", lambda s, _: ":" not in s.model.name)
CONVNET = OnlyIf("the model is a built-in convnet", lambda s, _: s.model.name in CONVNETS)
RESNET = OnlyIf("the model is a ResNet", lambda s, _: s.model.name in RESNETS)
STEM = OnlyIf(
    "the model is a ResNet or FastNet", lambda s, _: s.model.name in (*RESNETS, "fastnet")
)
VIT = OnlyIf("the model is `vit`", lambda s, _: s.model.name == "vit")
BUILT_IN_OPTIMISER = OnlyIf("the optimiser is a built-in one", lambda s, _: ":" not in s.optim.name)
SGD = OnlyIf("the optimiser is `sgd`", lambda s, _: s.optim.name == "sgd")
WARMING_UP = OnlyIf("`optim.warmup` is above 0", lambda s, _: s.optim.warmup)
HINTED = OnlyIf("the method is `cnt` or `cnt-plus`", lambda s, _: s.cnt.hinted)


class DataSettings(Section):
    # The folder or archive that holds the data set. If unset, it is looked for under `./data`.
    path: Annotated[str | None, ON_DISK] = None
    # The seed of the generated images, the holdout, the training subset and the label noise.
    seed: Seed = 0
    # The number of training images to generate, or to pick at random from a data set after the
    # holdout. If unset, the whole data set is used.
    train_images: int | None = Field(default=None, ge=4, le=MAX_GENERATED)
    # The number of test images to generate. If unset, it is 10,000, or 200 for Sort-of-CLEVR.
    test_images: Annotated[int | None, IF_GENERATED] = Field(default=None, ge=4, le=MAX_GENERATED)
    # The share of the training labels that are replaced by wrong ones, once before training.
    label_noise: Share = 0.0
    # The share of the training images that are held out, and tested on in place of the test set.
    holdout: float = Field(default=0.0, ge=0, le=0.5)
    # The side, in pixels, to which images are cropped and resized.
    size: Annotated[int, IF_STREAMED] = Field(default=224, ge=16, le=1024)
    # The number of threads that decode image files. If unset, there is one for each core.
    workers: Annotated[int | None, ON_DISK] = Field(default=None, ge=1, le=256)
    flip: bool = True  # Whether half of the training images are mirrored from left to right.
    # Whether each image is mirrored in every other epoch, and not at random.
    alternate_flips: Annotated[bool, FLIPPING] = False
    # The largest random shift of a training image, in pixels.
    pad: Annotated[int, IN_MEMORY] = Field(default=4, ge=0, le=64)
    # A run of fewer epochs than this shifts no images.
    pad_min_epochs: Annotated[float, IN_MEMORY] = Field(default=0.0, ge=0)
    # The alpha of mixup's Beta distribution. 0 turns mixup off.
    mixup: float = Field(default=0.0, ge=0, le=100)
    # The label smoothing in the loss. The hint is made from the unsmoothed label.
    label_smoothing: Fraction = 0.0


class ModelSettings(Section):
    # The network. docs/vision.md describes the built-in ones.
    name: Annotated[str, builtin_or_plugin(*CONVNETS, "vit")] = "resnet18"
    args: Args = {}  # The keyword arguments for a plugin model.
    # The activation function.
    activation: Annotated[Literal["mish", "relu", "gelu"], BUILT_IN] = "mish"
    dropout: Annotated[Fraction, BUILT_IN] = 0.1  # The dropout rate.
    # Whether a CPU makes dropout masks from 16 random bits, which is faster than torch's way.
    fast_dropout: Annotated[bool, RESNET] = False
    # The number of channels in the first stage. Each later stage has twice as many as the last.
    channels: Annotated[int, CONVNET] = Field(default=64, ge=1, le=512)
    # The normalisation: BatchNorm, GroupNorm, or only a learned scale and shift.
    norm: Annotated[Literal["batch", "group", "none"], CONVNET] = "batch"
    # The first layer's stride: 1 for `plain`, 2 or 3 as named, and 4 in all for `imagenet`.
    stem: Annotated[Literal["plain", "stride2", "stride3", "imagenet"], STEM] = "plain"
    # Whether the last feature map is averaged over its positions, or flattened.
    pool: Annotated[Literal["average", "flatten"], RESNET] = "average"
    # The head: a norm and one linear layer, or an MLP with two hidden layers and no norm.
    head: Annotated[Literal["linear", "mlp"], RESNET] = "linear"
    # Whether the head also takes the hint's embedding as input.
    hint_at_head: Annotated[bool, RESNET] = False
    # The side of the square patch that becomes one token, in pixels.
    patch: Annotated[int, VIT] = Field(default=15, ge=1, le=1024)
    width: Annotated[int, VIT] = Field(default=256, ge=1, le=4096)  # The width of a token.
    # The width of the hidden layer in each block's MLP.
    hidden: Annotated[int, VIT] = Field(default=512, ge=1, le=16_384)
    layers: Annotated[int, VIT] = Field(default=4, ge=1, le=96)  # The number of transformer blocks.
    # The number of attention heads. It must divide `model.width`.
    heads: Annotated[int, VIT] = Field(default=4, ge=1)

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
    # The optimiser. `adam` is AdamW. `muon` is Muon for convolutions and Adam for all else.
    name: Annotated[str, builtin_or_plugin("sgd", "adam", "muon")] = "sgd"
    args: Args = {}  # The keyword arguments for a plugin optimiser.
    lr: float = Field(default=0.1, gt=0)  # The peak learning rate.
    # The longest run, in updates, that uses the full `optim.lr`. A longer run multiplies the rate
    # by sqrt(this number / its updates). Giving `optim.lr` unsets the preset's value.
    full_rate_steps: int | None = Field(default=None, ge=1)
    # The momentum, which for Adam is the first beta.
    momentum: Annotated[Fraction, BUILT_IN_OPTIMISER] = 0.9
    nesterov: Annotated[bool, SGD] = False  # Whether the momentum is Nesterov's.
    # The weight decay. With `muon`, only the convolutions are decayed.
    weight_decay: Annotated[float, BUILT_IN_OPTIMISER] = Field(default=1e-4, ge=0)
    # Whether weight decay pulls a conditional norm's gamma towards 1, and not towards 0.
    conditional_gamma_to_one: Annotated[bool, SGD] = False
    # The largest norm of the gradient. If unset, it is not clipped.
    grad_clip: float | None = Field(default=None, gt=0)
    # The learning rate after the warm-up. `steps` divides it by 10 at 50% and again at 80% of the
    # run. `cosine` and `linear` take it to 0.
    schedule: Literal["steps", "cosine", "linear", "constant"] = "steps"
    # The share of the run over which the learning rate rises linearly from 0.
    warmup: Fraction = 0.0
    # The longest warm-up, in epochs. If unset, `optim.warmup` alone decides.
    max_warmup_epochs: Annotated[float | None, WARMING_UP] = Field(default=None, gt=0)


class EvalSettings(Section):
    # The noise levels at which `hinted_accuracy` is measured during training.
    levels: Annotated[tuple[Share, ...], HINTED] = (0.1, 0.25, 0.5, 0.75)
    # The number of test examples that are scored during training. The final score uses them all.
    examples: int = Field(default=1000, ge=1)
    # Whether a prediction averages the logits of an image and of its mirror image.
    mirror: bool = False


class VisionSettings(RunSettings):
    family = "vision"
    data_keys = (
        *("task", "data.seed", "data.holdout", "data.size"),
        *("data.train_images", "data.test_images", "data.label_noise"),
    )
    aliases = RunSettings.aliases | {
        "data": "data.path",
        "channels": "model.channels",
        "epochs": "train.epochs",
    }

    # The data set. `folder` is your own images, in one folder for each class.
    task: TaskName = "shapes"
    # The preset: `quick` takes minutes on a CPU, and `paper` is the CNT paper's recipe.
    preset: Literal["quick", "paper"] = "quick"
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    optim: OptimSettings = OptimSettings()
    eval: EvalSettings = EvalSettings()
