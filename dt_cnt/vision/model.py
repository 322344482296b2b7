"""A network with its input statistics and embeddings, and the card that describes it."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import apply_recipe
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.config import Section
from dt_cnt.vision import clevr, shapes
from dt_cnt.vision.networks import CaffeNet, ResNet, VisionTransformer, question_layer
from dt_cnt.vision.settings import SHAPES, ModelSettings, TaskName

QUESTION_WIDTH = 64


def _question_embedding(inputs: int) -> nn.Module:
    first, second = (
        question_layer(inputs, QUESTION_WIDTH),
        nn.Linear(QUESTION_WIDTH, QUESTION_WIDTH),
    )
    nn.init.kaiming_normal_(second.weight)
    return nn.Sequential(first, nn.Mish(), second, nn.Mish())


class Card(Section):
    """All that classifying needs beside the weights. It is saved in the model file."""

    task: Literal["vision"] = "vision"
    dataset: TaskName
    update: int = 0
    model: ModelSettings
    cnt: Recipe
    classes: tuple[str, ...]
    channels: Literal[1, 3]
    size: int = Field(ge=1, le=1024)
    crop: float = Field(gt=0, le=1)  # share of an image's shorter side that the network sees

    @property
    def outputs(self) -> int:
        return len(shapes.HEADS if self.dataset in SHAPES else self.classes)

    @property
    def question_size(self) -> int:
        return clevr.QUESTION_SIZE if self.dataset == "sort-of-clevr" else 0


class VisionModel(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, card: Card) -> None:
        super().__init__()
        s, cnt = card.model, card.cnt
        self.outputs, self.noise = card.outputs, cnt.noise
        self.register_buffer("mean", torch.zeros(card.channels, 1, 1))
        self.register_buffer("std", torch.ones(card.channels, 1, 1))
        # A convolutional network meets the question in its norm layers, in every method.
        asked = bool(card.question_size) and s.name != "vit"
        embedding_size = (2 * cnt.width if cnt.conditional else 0) + (
            QUESTION_WIDTH if asked else 0
        )
        sizes = card.channels, card.size, card.outputs, embedding_size
        self.net: nn.Module
        if s.name == "vit":
            self.net = VisionTransformer(s, *sizes, card.question_size)
        else:
            self.net = (CaffeNet if s.name == "caffenet" else ResNet)(s, *sizes)
        self.question_embedding = _question_embedding(card.question_size) if asked else None
        # Drawn last, so that one seed starts all methods from the same shared weights.
        self.hint_embedding = embedding_for(cnt, card.outputs) if cnt.conditional else None
        apply_recipe(self, cnt)
        # The weights decide the layout: that of an image with one channel is ambiguous.
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(
        self, images: Tensor, question: Tensor | None = None, hint: Hint | None = None
    ) -> Tensor:
        """Return logits for images (B, C, H, W) from 0 to 255. No hint means pure noise."""
        x = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        question = None if question is None else question.to(x.dtype)
        parts = []
        if self.hint_embedding is not None:
            t, y = hint or pure_noise((len(x), self.outputs), self.noise, device=x.device)
            parts.append(self.hint_embedding(t.to(x.device), y.to(x.device)))
        if self.question_embedding is not None:
            parts.append(self.question_embedding(question))
        return self.net(x, torch.cat(parts, dim=1) if parts else None, question)
