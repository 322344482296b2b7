"""The `paper` preset's ResNet9 in plain PyTorch, as a reference for results and for speed.

It is made of torch's standard layers alone, and shares no code with dt_cnt.
"""

import math

import torch
from torch import Tensor, nn

HEAD_WIDTH, BRANCH_WIDTH, FREQUENCIES, FOURIER_SCALE = 1024, 512, 32, 16.0


def _mlp(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.Mish(), nn.Linear(width, width), nn.Mish())


class Norm(nn.Module):
    """BatchNorm. With CNT, one linear layer on the embedding gives its scale and shift."""

    def __init__(self, channels: int, cnt: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=not cnt)
        self.linear = nn.Linear(2 * BRANCH_WIDTH, 2 * channels) if cnt else None

    def forward(self, x: Tensor, embedding: Tensor | None) -> Tensor:
        if self.linear is None:
            return self.norm(x)
        scale, shift = self.linear(embedding)[:, :, None, None].chunk(2, dim=1)
        return self.norm(x) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, inputs: int, stride: int, dropout: float, cnt: bool) -> None:
        super().__init__()
        outputs = stride * inputs
        self.norm1, self.norm2 = Norm(inputs, cnt), Norm(outputs, cnt)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 else None
        self.mish, self.dropout = nn.Mish(), nn.Dropout(dropout)

    def forward(self, x: Tensor, embedding: Tensor | None) -> Tensor:
        active = self.mish(self.norm1(x, embedding))
        inner = self.mish(self.norm2(self.conv1(active), embedding))
        skipped = x if self.shortcut is None else self.shortcut(active)
        return self.conv2(self.dropout(inner)) + skipped


class PlainResNet9(nn.Module):
    frequencies: Tensor

    def __init__(self, channels: int, classes: int, dropout: float, cnt: bool) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, 1, 1, bias=False)
        stages = (channels, 1), (channels, 2), (2 * channels, 2), (4 * channels, 2)
        self.blocks = nn.ModuleList(Block(*stage, dropout, cnt) for stage in stages)
        self.head = _mlp(8 * channels, HEAD_WIDTH).append(nn.Linear(HEAD_WIDTH, classes))
        if cnt:
            self.register_buffer("frequencies", FOURIER_SCALE * torch.randn(FREQUENCIES))
            self.level = _mlp(2 * FREQUENCIES, BRANCH_WIDTH)
            self.target = _mlp(classes, BRANCH_WIDTH)

    def forward(self, x: Tensor, hint: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Return logits for standardised images (B, 3, H, W), given a hint (t, y) with CNT."""
        embedding = None
        if hint is not None:
            t, y = hint
            angles = 2 * math.pi * torch.log(999 * t)[:, None] * self.frequencies
            fourier = torch.cat([angles.sin(), angles.cos()], dim=1)
            embedding = torch.cat([self.level(fourier), self.target(y)], dim=1)
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, embedding)
        return self.head(x.mean((2, 3)))
