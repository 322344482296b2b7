"""The networks. Each takes images, an embedding for its norm layers, and a question."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.norms import ConditionalBatchNorm, ConditionalGroupNorm, ConditionalScaleShift
from dt_cnt.nn.transformer import ACTIVATIONS, Layout, Transformer, gpt_linear
from dt_cnt.vision.settings import ModelSettings

STEMS = {"plain": (3, 1), "stride2": (5, 2), "stride3": (5, 3), "imagenet": (7, 2)}  # size, stride
GROUPS = 8  # of GroupNorm, or the most that divide the channels


def _norm(s: ModelSettings, channels: int, embedding_size: int) -> ConditionalScaleShift:
    if s.norm == "group":
        return ConditionalGroupNorm(math.gcd(GROUPS, channels), channels, embedding_size)
    kind = ConditionalBatchNorm if s.norm == "batch" else ConditionalScaleShift
    return kind(channels, embedding_size)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    """Pad so that the output's side is the input's over the stride, rounded up."""
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


def question_layer(inputs: int, outputs: int) -> nn.Linear:
    """A question has three or four ones. At torch's usual scale the network barely hears it."""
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
    def __init__(
        self, s: ModelSettings, inputs: int, outputs: int, stride: int, embedding_size: int
    ) -> None:
        super().__init__()
        self.activation, self.dropout = ACTIVATIONS[s.activation], s.dropout
        self.norm1, self.conv1 = _norm(s, inputs, embedding_size), _conv(inputs, outputs, 3, stride)
        self.norm2, self.conv2 = _norm(s, outputs, embedding_size), _conv(outputs, outputs, 3)
        self.shortcut = Shortcut(inputs, outputs, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x: Tensor, e: Tensor | None) -> Tensor:
        active = self.activation(self.norm1(x, e))
        inner = self.activation(self.norm2(self.conv1(active), e))
        inner = self.conv2(F.dropout(inner, self.dropout, self.training))
        return inner + (x if self.shortcut is None else self.shortcut(active))


class ResNet(nn.Module):
    def __init__(
        self, s: ModelSettings, channels: int, size: int, outputs: int, embedding_size: int
    ) -> None:
        super().__init__()
        self.settings, width = s, s.channels
        self.stem = _conv(channels, width, *STEMS[s.stem])
        self.blocks = nn.ModuleList()
        for stride in (1, 2, 2, 2):
            self.blocks.append(PreActivationBlock(s, width, stride * width, stride, embedding_size))
            width *= stride
            if s.name == "resnet18":
                self.blocks.append(PreActivationBlock(s, width, width, 1, embedding_size))
        self.norm = _norm(s, width, embedding_size)
        side = math.ceil(size / (8 * STEMS[s.stem][1] * (2 if s.stem == "imagenet" else 1)))
        self.head = nn.Linear(width * (side**2 if s.pool == "flatten" else 1), outputs)

    def forward(self, x: Tensor, e: Tensor | None, question: Tensor | None) -> Tensor:
        s, x = self.settings, self.stem(x)
        if s.stem == "imagenet":
            x = F.max_pool2d(x, 3, 2, 1)
        for block in self.blocks:
            x = block(x, e)
        x = ACTIVATIONS[s.activation](self.norm(x, e))
        return self.head(x.flatten(1) if s.pool == "flatten" else x.mean((2, 3)))


class CaffeNet(nn.Module):
    """Three stages of c; c, 2c; and 2c, 4c channels, then one linear layer."""

    def __init__(
        self, s: ModelSettings, channels: int, size: int, outputs: int, embedding_size: int
    ) -> None:
        super().__init__()
        self.activation, self.dropout, c = ACTIVATIONS[s.activation], s.dropout, s.channels
        stages = [(channels, c), (c, c, 2 * c), (2 * c, 2 * c, 4 * c)]
        self.stages = [len(widths) - 1 for widths in stages]
        self.convs = nn.ModuleList(
            _conv(*pair, 3, bias=True) for widths in stages for pair in pairwise(widths)
        )
        self.norms = nn.ModuleList(_norm(s, widths[-1], embedding_size) for widths in stages)
        self.head = nn.Linear(4 * c * math.ceil(size / 8) ** 2, outputs)

    def forward(self, x: Tensor, e: Tensor | None, question: Tensor | None) -> Tensor:
        convs = iter(self.convs)
        for depth, norm in zip(self.stages, self.norms, strict=True):
            for _ in range(depth):
                x = self.activation(next(convs)(x))
            x = norm(F.max_pool2d(x, 3, 2, 1), e)
        return self.head(F.dropout(x.flatten(1), self.dropout, self.training))


class VisionTransformer(nn.Module):
    """A class token, a token for the question if there is one, and a token for each patch."""

    def __init__(
        self,
        s: ModelSettings,
        channels: int,
        size: int,
        outputs: int,
        embedding_size: int,
        question_size: int,
        fast: bool = True,
    ) -> None:
        super().__init__()
        self.patch, self.margin = s.patch, -size % s.patch
        self.patches = nn.Linear(channels * s.patch**2, s.width)
        self.positions = nn.Parameter(torch.randn(math.ceil(size / s.patch) ** 2, s.width))
        self.class_token = nn.Parameter(torch.randn(1, 1, s.width))
        self.question = question_layer(question_size, s.width) if question_size else None
        activation = ACTIVATIONS[s.activation]
        layout = Layout(s.width, s.layers, s.heads, s.hidden, s.dropout, False, activation, fast)
        self.transformer = Transformer(layout, embedding_size)
        for layer in self.transformer.modules():
            if isinstance(layer, nn.Linear):  # as the Vision Transformer starts, and GPT does not
                nn.init.xavier_uniform_(layer.weight)
        self.head = gpt_linear(s.width, outputs)

    def forward(self, x: Tensor, e: Tensor | None, question: Tensor | None) -> Tensor:
        if self.margin:
            x = F.pad(x, (0, self.margin, 0, self.margin))
        grid = x.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        patches = grid.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)  # (B, patches, pixels)
        tokens = [self.class_token.expand(len(x), -1, -1), self.patches(patches) + self.positions]
        if self.question is not None:
            tokens.append(self.question(question).unsqueeze(1))
        return self.head(self.transformer(torch.cat(tokens, dim=1), e, slice(0, 1), e)[:, 0])
