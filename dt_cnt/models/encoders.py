"""Encoders, which turn an observation into the feature vector of its state token."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK
from dt_cnt.models.fast import changed_pixels, linear

FOURIER_SCALE = 1.4  # the frequencies' typical size, in radians for one std of the input
STACKS_AT_A_TIME = 256  # on a CPU, convolving a batch in parts saves memory


class FrameEncoder(nn.Module):
    """DQN's convolutions. They map uint8 stacks (..., 4, 84, 84) to features (..., width)."""

    mean_frame: Tensor
    spread_frame: Tensor | None  # each pixel's std, under the name that saved models use

    def __init__(
        self,
        channels: tuple[int, int, int],
        width: int,
        standardise: bool,
        by_pixel: bool = False,
        fast: bool = True,
    ) -> None:
        super().__init__()
        self.standardise, self.fast, self.activation = standardise, fast, torch.relu_
        self.register_buffer("mean_frame", torch.zeros(FRAME_SHAPE))
        self.register_buffer("spread_frame", torch.ones(FRAME_SHAPE) if by_pixel else None)
        self.conv1 = nn.Conv2d(FRAME_STACK, channels[0], 8, 4)
        self.conv2 = nn.Conv2d(channels[0], channels[1], 4, 2)
        self.conv3 = nn.Conv2d(channels[1], channels[2], 3, 1)
        kind = linear.Linear if fast else nn.Linear
        self.linear = kind(7 * 7 * channels[2], width)  # reads (row, column, channel)

    def convolve(self, stacks: Tensor) -> Tensor:
        """Map stacks (B, K, 4, 84, 84) to the values of their feature maps, channels last."""
        convs, kernel = (self.conv1, self.conv2, self.conv3), self.conv1.weight
        mean, std = self.mean_frame if self.standardise else None, self.spread_frame
        if std is None:  # scaling the kernel is cheaper than scaling every pixel
            kernel = kernel / (32.0 if self.standardise else 255.0)

        def convolve_all(part: Tensor) -> Tensor:
            # Channels last, in which convolutions run twice as fast.
            pixels = torch.stack([frames.flatten(-2) for frames in part.unbind(2)], dim=-1)
            x = pixels.flatten().to(kernel.dtype).view(-1, *FRAME_SHAPE, FRAME_STACK)
            if mean is not None:
                x = x - mean.unsqueeze(-1).repeat(1, 1, FRAME_STACK)
            if std is not None:
                x = x / std.unsqueeze(-1).repeat(1, 1, FRAME_STACK)
            x = self.activation(
                convs[0]._conv_forward(x.permute(0, 3, 1, 2), kernel, convs[0].bias)
            )
            for conv in convs[1:]:
                x = self.activation(conv(x))
            return x.permute(0, 2, 3, 1)

        if self.fast:  # the same result, computed only where the picture has changed
            x = changed_pixels.convolve(stacks, mean, std, kernel, convs, self.activation)
            if x is not None:
                return x
        parts = (
            stacks.split(max(STACKS_AT_A_TIME // stacks.shape[1], 1)) if stacks.is_cpu else [stacks]
        )
        return (
            convolve_all(stacks) if len(parts) == 1 else torch.cat(list(map(convolve_all, parts)))
        )

    def forward(self, states: Tensor) -> Tensor:
        stacks = states if states.ndim == 5 else states.reshape(1, -1, *states.shape[-3:])
        return self.linear(self.convolve(stacks).reshape(*states.shape[:-3], -1))

    def refit(
        self, other_game: bool, mean_frame: Tensor, spread_frame: Tensor | None = None
    ) -> bool:
        """For --init-from: use the new data's statistics if the old ones are another game's."""
        if changed := other_game and self.standardise:
            self.mean_frame, self.spread_frame = mean_frame, spread_frame
        return changed


class Standardise(nn.Module):
    mean: Tensor
    std: Tensor  # infinite for a value that never varied, which is then never read

    def __init__(self, shape: tuple[int, ...], moments: tuple[Tensor, Tensor] | None) -> None:
        super().__init__()
        mean, std = moments or (torch.zeros(shape), torch.ones(shape))
        self.register_buffer("mean", mean.clone())
        self.register_buffer("std", std.clone())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def refit(self, mean: Tensor, std: Tensor, **_: bool) -> bool:
        """For --init-from: use the new data's statistics where the old ones do not fit it."""
        ratio = torch.where(std.isinf(), 1, std / self.std)
        far = ((mean - self.mean).abs() > 3 * self.std) | (ratio < 0.1) | (ratio > 4)
        self.mean, self.std = mean.where(far, self.mean), std.where(far, self.std)
        return bool(far.any())


class VectorEncoder(nn.Module):
    """A linear layer. It can also read random Fourier features, which tell close states apart."""

    frequencies: Tensor | None

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int,
        moments: tuple[Tensor, Tensor] | None,
        fourier: int = 0,
        path: str = "",
    ) -> None:
        super().__init__()
        self.path = path  # of the part of the observation that it reads
        self.axes, self.standardise = len(shape), Standardise(shape, moments)
        size = math.prod(shape)
        self.linear = nn.Linear(size + 2 * fourier, width)
        frequencies = (
            torch.randn(size, fourier) * FOURIER_SCALE / math.sqrt(size) if fourier else None
        )
        self.register_buffer("frequencies", frequencies)

    def forward(self, states: Tensor) -> Tensor:
        x = self.standardise(states)
        x = x.flatten(-self.axes) if self.axes else x.unsqueeze(-1)
        if self.frequencies is not None:
            angles = x @ self.frequencies
            x = torch.cat([x, angles.sin(), angles.cos()], -1)
        return self.linear(x)


class ImageEncoder(nn.Module):
    """Strided convolutions for uint8 images (H, W), (H, W, C) or (C, H, W) of any size."""

    MAX_SIDE = 8  # of the last feature map

    def __init__(self, shape: tuple[int, ...], channels: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.axes, self.channels_last = len(shape), len(shape) == 2 or shape[2] <= 4
        self.shape = shape if len(shape) == 3 else (*shape, 1)
        depth, *sides = (self.shape[2], *shape[:2]) if self.channels_last else shape
        self.convs = nn.Sequential()
        while len(self.convs) < 2 * len(channels) or max(sides) > self.MAX_SIDE:
            outputs = channels[min(len(self.convs) // 2, len(channels) - 1)]
            stride = 2 if max(sides) > self.MAX_SIDE else 1
            self.convs.extend([nn.Conv2d(depth, outputs, 3, stride, 1), nn.ReLU()])
            depth, sides = outputs, [math.ceil(side / stride) for side in sides]
        self.linear = nn.Linear(depth * math.prod(sides), width)

    def forward(self, states: Tensor) -> Tensor:
        x = states.reshape(-1, *self.shape) / 127.5 - 1
        x = self.convs(x.permute(0, 3, 1, 2) if self.channels_last else x)
        return self.linear(x.reshape(*states.shape[: -self.axes], -1))


class SumEncoder(nn.Module):
    """For a Dict: the sum of its parts' features."""

    def __init__(self, parts: dict[str, nn.Module]) -> None:
        super().__init__()
        self.keys = sorted(parts)  # a key may be any text, and a module's name may not
        self.parts = nn.ModuleList(parts[key] for key in self.keys)

    def forward(self, states: dict[str, Any]) -> Tensor:
        features = [part(states[key]) for key, part in zip(self.keys, self.parts, strict=True)]
        return torch.stack(features).sum(0) / math.sqrt(len(features))
