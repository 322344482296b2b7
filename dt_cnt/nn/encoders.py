"""From an observation to the features of its token."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK


class FrameEncoder(nn.Module):
    """DQN's convolutions. They map uint8 stacks (..., 4, 84, 84) to features (..., width)."""

    mean_frame: Tensor

    def __init__(self, channels: tuple[int, int, int], width: int, standardise: bool) -> None:
        super().__init__()
        self.standardise = standardise
        self.register_buffer("mean_frame", torch.zeros(FRAME_SHAPE))
        self.conv1 = nn.Conv2d(FRAME_STACK, channels[0], 8, 4)
        self.conv2 = nn.Conv2d(channels[0], channels[1], 4, 2)
        self.conv3 = nn.Conv2d(channels[1], channels[2], 3, 1)
        self.linear = nn.Linear(7 * 7 * channels[2], width)  # reads (row, column, channel)

    def first_kernel(self) -> Tensor:
        """Return conv1's weight over the pixels' scale, which spares dividing every pixel."""
        return self.conv1.weight / (32 if self.standardise else 255)

    def convolve(self, stacks: Tensor) -> Tensor:
        """Map stacks (B, K, 4, 84, 84) to feature maps (B * K, 7, 7, channels)."""
        kernel = self.first_kernel()
        # Channels last, in which convolutions run twice as fast.
        pixels = torch.stack([frames.flatten(-2) for frames in stacks.unbind(2)], dim=-1)
        x = pixels.flatten().to(kernel.dtype).view(-1, *FRAME_SHAPE, FRAME_STACK)
        if self.standardise:
            x = x - self.mean_frame.unsqueeze(-1).repeat(1, 1, FRAME_STACK)
        x = F.conv2d(x.permute(0, 3, 1, 2), kernel, self.conv1.bias, self.conv1.stride).relu_()
        return self.conv3(self.conv2(x).relu_()).relu_().permute(0, 2, 3, 1)

    def forward(self, states: Tensor) -> Tensor:
        stacks = states if states.ndim == 5 else states.reshape(1, -1, *states.shape[-3:])
        return self.linear(self.convolve(stacks).reshape(*states.shape[:-3], -1))
