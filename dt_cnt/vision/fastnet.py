"""FastNet, a network for photographs that learns in a few epochs.

Its ideas are those of the CIFAR-10 speed runs (Page 2019; Jordan 2024, arXiv 2404.00498): a fixed
first layer that whitens patches, convolutions that start as the identity, pooling before the norm,
and scaled-down logits.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.vision.networks import Layers

STRIDES = {"plain": 1, "stride2": 2, "stride3": 3, "imagenet": 4}  # for each `model.stem`
COMPONENTS = 12  # principal components kept for each patch; a 2x2 colour patch has just 12
VARIANCE_FLOOR = 5e-4  # keeps the faintest components from being amplified without limit
PATCHES_A_SIDE = 32  # the whitening is fitted to at most this many patches along an image's side
LOGIT_SCALE = 1 / 3


class Whitening(nn.Module):
    """Project each patch on the data's principal components, scaled to unit variance.

    A component's positive and negative parts get a channel each, so the ReLU loses nothing.
    """

    filters: Tensor

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride, self.side = stride, 2 * stride
        self.outputs = 2 * min(COMPONENTS, channels * self.side**2)
        self.register_buffer("filters", torch.zeros(self.outputs, channels, self.side, self.side))

    def fit(self, images: Tensor) -> None:
        """Set the filters from a sample (B, C, H, W) of standardised images."""
        spacing = max(self.stride, images.shape[2] // PATCHES_A_SIDE)
        patches = F.unfold(images, self.side, stride=spacing).mT.flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))  # ascending
        scaled = directions * (variances + VARIANCE_FLOOR).rsqrt()
        largest = scaled.T[-self.outputs // 2 :]
        self.filters.copy_(torch.cat([largest, -largest]).reshape(self.filters.shape))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.filters, stride=self.stride).relu_()


def _identity_conv(inputs: int, outputs: int) -> nn.Conv2d:
    """Return a convolution whose first filters copy their input channel. The rest are random."""
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight[:inputs])
    return conv


class Stage(nn.Module):
    def __init__(self, layers: Layers, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = layers
        self.conv1, self.norm1 = _identity_conv(inputs, outputs), layers.norm(outputs)
        self.conv2, self.norm2 = _identity_conv(outputs, outputs), layers.norm(outputs)

    def forward(self, x: Tensor, e: Tensor | None) -> Tensor:
        x = F.max_pool2d(self.conv1(x), min(2, x.shape[2]))  # a map of one pixel stays as it is
        x = self.layers.activate(self.norm1(x, e))
        return self.layers.activate(self.norm2(self.conv2(x), e))


class FastNet(nn.Module):
    """Whitening, three stages of c, 2c and 4c channels, a global maximum and one linear layer."""

    def __init__(self, layers: Layers, channels: int, size: int, outputs: int) -> None:
        super().__init__()
        self.dropout, c = layers.settings.dropout, layers.settings.channels
        self.whitening = Whitening(channels, STRIDES[layers.settings.stem])
        widths = self.whitening.outputs, c, 2 * c, 4 * c
        self.stages = nn.ModuleList(Stage(layers, *pair) for pair in pairwise(widths))
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, x: Tensor, e: Tensor | None, question: Tensor | None) -> Tensor:
        x = self.whitening(x)
        for stage in self.stages:
            x = stage(x, e)
        return LOGIT_SCALE * self.head(F.dropout(x.amax((2, 3)), self.dropout, self.training))
