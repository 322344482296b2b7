"""The ResNets, CaffeNet and the vision transformer.

Each is called with images x, the embedding e that its conditional norms read, and a question.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.norms import ConditionalBatchNorm, ConditionalGroupNorm, ConditionalScaleShift
from dt_cnt.models import gpt_speedups
from dt_cnt.models.fast import dropout, linear, mish
from dt_cnt.models.gpt import ACTIVATIONS, GPT, GPTConfig, gpt_linear
from dt_cnt.vision.settings import ModelSettings

# The first convolution's kernel size and stride, for each `model.stem`.
STEMS = {"plain": (3, 1), "stride2": (5, 2), "stride3": (5, 3), "imagenet": (7, 2)}
GROUPS = 8  # GroupNorm has this many groups, or fewer if they would not divide the channels
HEAD_WIDTH = 1024  # the width of the MLP head's two hidden layers


@dataclass(frozen=True)
class Layers:
    """The norm, activation and dropout that the settings choose for a convolutional network."""

    settings: ModelSettings
    embedding_size: int  # the length of e; with 0, the norms are not conditional
    fast: bool  # whether to use the faster Mish, dropout and linear layers of models/fast/

    def norm(self, channels: int) -> ConditionalScaleShift:
        if self.settings.norm == "group":
            return ConditionalGroupNorm(math.gcd(GROUPS, channels), channels, self.embedding_size)
        kind = ConditionalBatchNorm if self.settings.norm == "batch" else ConditionalScaleShift
        return kind(channels, self.embedding_size)

    def activate(self, x: Tensor) -> Tensor:
        name = self.settings.activation
        return mish.mish(x) if self.fast and name == "mish" else ACTIVATIONS[name](x)

    def drop(self, x: Tensor, training: bool) -> Tensor:
        """Apply dropout to channels-last maps (B, C, H, W)."""
        if not (self.fast and self.settings.fast_dropout):
            return F.dropout(x, self.settings.dropout, training)
        in_memory_order = x.permute(0, 2, 3, 1)
        return dropout.dropout(in_memory_order, self.settings.dropout, training).permute(0, 3, 1, 2)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    """Return a convolution that is padded so that its output's side is ceil(side / stride)."""
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


def question_layer(inputs: int, outputs: int) -> nn.Linear:
    """Return a layer with large weights, since only three or four of a question's inputs are 1."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.5)
    return layer


class Shortcut(nn.Conv2d):
    """A strided 1x1 convolution.

    With under 8 channels, oneDNN's AVX2 kernel for its gradient writes out of bounds (torch 2.13).
    Taking the stride first gives the same result through another kernel.
    """

    def forward(self, input: Tensor) -> Tensor:
        if self.in_channels >= 8:
            return super().forward(input)
        return F.conv2d(F.avg_pool2d(input, 1, self.stride[0]), self.weight)


class PreActivationBlock(nn.Module):
    def __init__(self, layers: Layers, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.layers = layers
        self.norm1, self.conv1 = layers.norm(inputs), _conv(inputs, outputs, 3, stride)
        self.norm2, self.conv2 = layers.norm(outputs), _conv(outputs, outputs, 3)
        self.shortcut = Shortcut(inputs, outputs, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x: Tensor, e: Tensor | None) -> Tensor:
        active = self.layers.activate(self.norm1(x, e))
        inner = self.layers.activate(self.norm2(self.conv1(active), e))
        inner = self.conv2(self.layers.drop(inner, self.training))
        return inner + (x if self.shortcut is None else self.shortcut(active))


class ResNet(nn.Module):
    def __init__(self, layers: Layers, channels: int, size: int, outputs: int) -> None:
        super().__init__()
        settings = layers.settings
        self.layers, width = layers, settings.channels
        self.stem = _conv(channels, width, *STEMS[settings.stem])
        self.blocks = nn.ModuleList()
        for stride in (1, 2, 2, 2):
            self.blocks.append(PreActivationBlock(layers, width, stride * width, stride))
            width *= stride
            if settings.name == "resnet18":
                self.blocks.append(PreActivationBlock(layers, width, width, 1))
        self.norm = layers.norm(width) if settings.head == "linear" else None
        total_stride = 8 * STEMS[settings.stem][1] * (2 if settings.stem == "imagenet" else 1)
        side = math.ceil(size / total_stride)
        features = width * side**2 if settings.pool == "flatten" else width
        features += layers.embedding_size if settings.hint_at_head else 0
        widths = [features, HEAD_WIDTH, HEAD_WIDTH] if settings.head == "mlp" else [features]
        hidden_layer = linear.Linear if layers.fast else nn.Linear
        self.hidden = nn.ModuleList(hidden_layer(*pair) for pair in pairwise(widths))
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, x: Tensor, e: Tensor | None, question: Tensor | None) -> Tensor:
        settings, x = self.layers.settings, self.stem(x)
        if settings.stem == "imagenet":
            x = F.max_pool2d(x, 3, 2, 1)
        for block in self.blocks:
            x = block(x, e)
        if self.norm is not None:
            x = self.layers.activate(self.norm(x, e))
        x = x.flatten(1) if settings.pool == "flatten" else x.mean((2, 3))
        if settings.hint_at_head and e is not None:
            x = torch.cat([x, e], dim=1)
        for layer in self.hidden:
            x = self.layers.activate(layer(x))
        return self.head(x)


class CaffeNet(nn.Module):
    """Three stages of convolutions, each ending in a max-pool and a norm, then a linear layer."""

    def __init__(self, layers: Layers, channels: int, size: int, outputs: int) -> None:
        super().__init__()
        self.layers, c = layers, layers.settings.channels
        stages = [(channels, c), (c, c, 2 * c), (2 * c, 2 * c, 4 * c)]
        self.depths = [len(widths) - 1 for widths in stages]
        self.convs = nn.ModuleList(
            _conv(*pair, 3, bias=True) for widths in stages for pair in pairwise(widths)
        )
        self.norms = nn.ModuleList(layers.norm(widths[-1]) for widths in stages)
        self.head = nn.Linear(4 * c * math.ceil(size / 8) ** 2, outputs)

    def forward(self, x: Tensor, e: Tensor | None, question: Tensor | None) -> Tensor:
        convs = iter(self.convs)
        for depth, norm in zip(self.depths, self.norms, strict=True):
            for _ in range(depth):
                x = self.layers.activate(next(convs)(x))
            x = norm(F.max_pool2d(x, 3, 2, 1), e)
        return self.head(F.dropout(x.flatten(1), self.layers.settings.dropout, self.training))


class VisionTransformer(nn.Module):
    """A ViT. Its tokens are a class token, one for each patch, and one for any question."""

    def __init__(
        self,
        settings: ModelSettings,
        channels: int,
        size: int,
        outputs: int,
        embedding_size: int,
        question_size: int,
        fast: bool,
    ) -> None:
        super().__init__()
        self.patch, self.margin = settings.patch, -size % settings.patch
        self.patches = nn.Linear(channels * settings.patch**2, settings.width)
        patch_count = math.ceil(size / settings.patch) ** 2
        self.positions = nn.Parameter(torch.randn(patch_count, settings.width))
        self.class_token = nn.Parameter(torch.randn(1, 1, settings.width))
        self.question = question_layer(question_size, settings.width) if question_size else None
        activation = ACTIVATIONS[settings.activation]
        sizes = settings.width, settings.layers, settings.heads, settings.hidden
        config = GPTConfig(*sizes, settings.dropout, False, activation, fast)  # not causal
        self.transformer = GPT(config, embedding_size)
        for layer in self.transformer.modules():
            if isinstance(layer, nn.Linear):  # ViT's initialisation differs from GPT's
                nn.init.xavier_uniform_(layer.weight)
        self.head = gpt_linear(settings.width, outputs)

    def forward(self, x: Tensor, e: Tensor | None, question: Tensor | None) -> Tensor:
        if self.margin:
            x = F.pad(x, (0, self.margin, 0, self.margin))
        grid = x.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        patches = grid.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)  # (B, patches, pixels)
        tokens = [self.class_token.expand(len(x), -1, -1), self.patches(patches) + self.positions]
        if self.question is not None:
            tokens.append(self.question(question).unsqueeze(1))
        class_token_only = gpt_speedups.Speedups(needed=slice(0, 1))
        return self.head(self.transformer(torch.cat(tokens, dim=1), e, class_token_only)[:, 0])
