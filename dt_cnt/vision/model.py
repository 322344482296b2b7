"""The whole classifier: input scaling, the hint's and the question's embeddings, and a network."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import apply_recipe
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.engine import plugins
from dt_cnt.errors import UserError
from dt_cnt.settings.common import Compute, Section
from dt_cnt.vision import clevr, shapes
from dt_cnt.vision.fastnet import FastNet
from dt_cnt.vision.networks import CaffeNet, Layers, ResNet, VisionTransformer, question_layer
from dt_cnt.vision.settings import SHAPES, ModelSettings, TaskName

QUESTION_WIDTH = 64
CONVOLUTIONAL = {"resnet18": ResNet, "resnet9": ResNet, "fastnet": FastNet, "caffenet": CaffeNet}


def _question_embedding(inputs: int) -> nn.Module:
    first = question_layer(inputs, QUESTION_WIDTH)
    second = nn.Linear(QUESTION_WIDTH, QUESTION_WIDTH)
    nn.init.kaiming_normal_(second.weight)
    return nn.Sequential(first, nn.Mish(), second, nn.Mish())


class PluginSpec(NamedTuple):
    """The argument with which a plugin model or loss is built."""

    num_classes: int
    observation_shape: tuple[int, int, int]  # (C, H, W)
    question_size: int  # if not 0, the network gets a question after the images
    cnt: Recipe


class ModelCard(Section):
    """The JSON metadata in a model file: everything but the weights that classifying needs."""

    task: Literal["vision"] = "vision"
    dataset: TaskName
    update: int = 0
    parts: dict[str, str] = {}  # the fingerprint of each plugin's source code
    model: ModelSettings
    cnt: Recipe
    compute: Compute = Compute()
    classes: tuple[str, ...]
    channels: Literal[1, 3]
    size: int = Field(ge=1, le=1024)
    crop: float = Field(gt=0, le=1)  # the share of an image's shorter side that the network sees
    mirror: bool = False  # whether a prediction averages an image and its mirror image

    @property
    def outputs(self) -> int:
        return len(shapes.HEADS if self.dataset in SHAPES else self.classes)

    @property
    def question_size(self) -> int:
        return clevr.QUESTION_SIZE if self.dataset == "sort-of-clevr" else 0

    @property
    def spec(self) -> PluginSpec:
        image_shape = self.channels, self.size, self.size
        return PluginSpec(self.outputs, image_shape, self.question_size, self.cnt)


class VisionModel(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard, plugin: str | Callable[..., nn.Module] | None = None):
        super().__init__()
        settings, cnt = card.model, card.cnt
        self.outputs, self.noise, self.mirror = card.outputs, cnt.noise, card.mirror
        self.is_plugin, self.conditional = plugin is not None, cnt.conditional
        self.register_buffer("mean", torch.zeros(card.channels, 1, 1))
        self.register_buffer("std", torch.ones(card.channels, 1, 1))
        if plugin is not None:
            self.net = plugins.build_model(plugin, card.spec, settings.args, card.outputs, cnt)
            return
        # A convnet gets the question through its conditional norms, even in the baseline.
        in_norms = bool(card.question_size) and settings.name != "vit"
        embedding_size = 2 * cnt.width if cnt.conditional else 0
        embedding_size += QUESTION_WIDTH if in_norms else 0
        sizes, fast = (card.channels, card.size, card.outputs), card.compute.fast
        if settings.name == "vit":
            self.net = VisionTransformer(settings, *sizes, embedding_size, card.question_size, fast)
        else:
            self.net = CONVOLUTIONAL[settings.name](Layers(settings, embedding_size, fast), *sizes)
        self.question_embedding = _question_embedding(card.question_size) if in_norms else None
        # This is built last, so that a seed gives every method the same initial network.
        self.hint_embedding = embedding_for(cnt, card.outputs) if cnt.conditional else None
        apply_recipe(self, cnt)
        # The weights must set the memory format, since a grey image's own format is ambiguous.
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def fit_inputs(self, images: Tensor) -> None:
        """Take the inputs' statistics from a sample of training images (B, C, H, W)."""
        std, mean = torch.std_mean(images.float(), (0, 2, 3), correction=0, keepdim=True)
        self.mean, self.std = mean[0], std[0].clamp(min=1)
        if isinstance(self.net, FastNet):
            self.net.whitening.fit((images - self.mean) / self.std)

    def predict(self, images: Tensor, question: Tensor | None, hint: Hint) -> Tensor:
        """Return the logits for a prediction, averaged over the mirror image if that is set."""
        logits = self(images, question, hint)
        return (logits + self(images.flip(-1), question, hint)) / 2 if self.mirror else logits

    def forward(
        self, images: Tensor, question: Tensor | None = None, hint: Hint | None = None
    ) -> Tensor:
        """Return logits for images (B, C, H, W) from 0 to 255. No hint means pure noise."""
        x = (images - self.mean) / self.std
        question = None if question is None else question.to(x.dtype)
        if self.conditional:
            t, y = hint or pure_noise((len(x), self.outputs), self.noise, device=x.device)
            hint = Hint(t.to(x.device), y.to(x.device))
        if self.is_plugin:
            return self._call_plugin(x, question, hint if self.conditional else None)
        embeddings = [self.hint_embedding(*hint)] if self.hint_embedding and hint else []
        if self.question_embedding is not None:
            embeddings.append(self.question_embedding(question))
        x = x.contiguous(memory_format=torch.channels_last)
        return self.net(x, torch.cat(embeddings, dim=1) if embeddings else None, question)

    def _call_plugin(self, x: Tensor, question: Tensor | None, hint: Hint | None) -> Tensor:
        inputs = [x] if question is None else [x, question]
        logits = self.net(*inputs, **({"hint": hint} if hint else {}))
        if not isinstance(logits, Tensor) or logits.shape != (len(x), self.outputs):
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UserError(f"The model must return logits ({len(x)}, {self.outputs}), not {got}.")
        return logits
