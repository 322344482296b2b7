"""An encoder that reads an image as a few keypoints, for learning from few demonstrations.

Convolutions make a heat map for each keypoint, and a spatial softmax turns it into a position
(Levine et al. 2016). Demonstrated actions say too little about where things are to train that in
minutes. So the keypoints must also redraw the image, as in a spatial autoencoder (Finn et al.
2016).

A position is (x, y), from the image's centre, in units of half its longer side.
Shapes: N is the number of images, C of colours, and P of keypoints.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.data.units import Moments

MAX_TURN, MAX_SHIFT = math.radians(30), 0.1  # of an image in training
POSITION_STD = 0.3  # typical of a keypoint. It takes the place of a vector observation's std
BLOB_STD = 0.05  # the size of a keypoint's blob at the start
BLOB_OPACITY = 4.0  # at its centre, a blob weighs this many times as much as the background
REDRAWING_WEIGHT = 3.0  # of the loss for redrawing, beside that of the actions
PIXEL_SCALE, MIN_PIXEL_STD = 64.0, 2.0  # in grey levels


def _centres(size: tuple[int, int], extent: Tensor) -> Tensor:
    """Return the positions (rows, columns, 2) of a grid's cells. `extent` is the image's corner."""
    ys, xs = ((2 * torch.arange(count) + 1) / count - 1 for count in size)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1) * extent


def _scaled(pixels: Tensor) -> Tensor:
    return (pixels / PIXEL_SCALE).sub_(2)


class Painter(nn.Module):
    """Draws a coloured blob at each keypoint, over a background. All of these are learned."""

    cells: Tensor
    variance: Tensor

    def __init__(self, keypoints: int, cells: Tensor, mean: Tensor, std: Tensor) -> None:
        """`mean` and `std` (C, H, W) are those of each pixel in the data."""
        super().__init__()
        self.register_buffer("cells", cells)
        self.register_buffer("variance", (std.square().mean() + MIN_PIXEL_STD**2) / PIXEL_SCALE**2)
        background = _scaled(F.interpolate(mean[None], cells.shape[:2], mode="bilinear")[0])
        self.background = nn.Parameter(background.contiguous())
        # A blob's colour is BLOB_OPACITY times its entry here, so that colours are learned fast.
        self.colours = nn.Parameter(background.mean((1, 2)).repeat(keypoints, 1) / BLOB_OPACITY)
        self.log_sizes = nn.Parameter(torch.zeros(keypoints, 1))

    def forward(self, points: Tensor) -> Tensor:
        """Map keypoints (N, P, 2) to small pictures (N, C, rows, columns)."""
        sizes = BLOB_STD * self.log_sizes.exp()

        def profile(axis: int, cells: Tensor) -> Tensor:
            distances = (points[..., axis, None] - cells) / sizes
            return (-distances.square().clamp(max=30) / 2).exp()  # far smaller numbers are slow

        across, down = profile(0, self.cells[0, :, 0]), profile(1, self.cells[:, 0, 1])
        paints = BLOB_OPACITY * F.pad(BLOB_OPACITY * self.colours, (0, 1), value=1)
        sums = torch.einsum("npy,pc,npx->ncyx", down, paints, across)
        colour, weight = sums.split(len(self.background), 1)
        return (self.background + colour) / (1 + weight)

    def loss(self, points: Tensor, pixels: Tensor) -> Tensor:
        """Return each image's squared error (N,), as a share of the pixels' variance."""
        target = _scaled(F.interpolate(pixels, self.cells.shape[:2], mode="bilinear"))
        return (self(points) - target).square().mean((1, 2, 3)) / self.variance


class KeypointEncoder(nn.Module):
    """Maps images (..., H, W), (..., H, W, C) or (..., C, H, W), from 0 to 255, to (..., width)."""

    extent: Tensor
    samples: Tensor  # where the image is sampled, at about half its resolution
    cells: Tensor  # of a heat map

    def __init__(
        self,
        shape: tuple[int, ...],
        channels: tuple[int, int, int],
        keypoints: int,
        width: int,
        moments: Moments | None,
        input_noise: float,
    ) -> None:
        super().__init__()
        self.shape, self.input_noise = shape, input_noise
        mean, std = (self._planes(x)[0] for x in moments or (torch.zeros(shape),) * 2)
        colours, *sides = mean.shape
        rows, columns = (max(round(side / 8), 2) for side in sides)
        self.register_buffer("extent", torch.tensor(sides[::-1]) / max(sides))
        self.register_buffer("samples", _centres((4 * rows, 4 * columns), self.extent))
        self.register_buffer("cells", _centres((rows, columns), self.extent).flatten(0, 1))
        self.convs = nn.Sequential()
        layers = zip((colours, *channels), channels, (4, 4, 3), (2, 2, 1), strict=False)
        for inputs, outputs, kernel, stride in layers:
            conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
            self.convs.extend([conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        self.convs.append(nn.Conv2d(channels[-1], keypoints, 1, bias=False))
        self.linear = nn.Linear(2 * keypoints, width)
        self.painter = Painter(keypoints, _centres((2 * rows, 2 * columns), self.extent), mean, std)
        self.redrawing_loss: Tensor | None = None  # of the last training pass, until it is taken

    def _planes(self, images: Tensor) -> Tensor:
        """Return the images as floats (N, C, H, W)."""
        x = images.reshape(-1, *self.shape)
        if x.ndim == 3:
            return x.unsqueeze(1).float()
        return (x.permute(0, 3, 1, 2) if self.shape[2] <= 4 else x).float()

    def _locate(self, sampled: Tensor) -> Tensor:
        heat = self.convs(_scaled(sampled).contiguous(memory_format=torch.channels_last))
        return heat.flatten(2).softmax(-1) @ self.cells

    def keypoints(self, images: Tensor) -> Tensor:
        """Return the keypoints (N, P, 2) that the policy reads outside training."""
        size = self.samples.shape[:2]
        return self._locate(F.interpolate(self._planes(images), size, mode="bilinear"))

    def _keypoints_of_moved(self, pixels: Tensor) -> Tensor:
        """Turn and shift each image at random, find its keypoints, and move those back.

        The actions thus stay right for the image, whatever they mean, and a keypoint is of use
        only if it follows what it marks.
        """
        angles, *shifts = 2 * torch.rand(3, len(pixels), device=pixels.device) - 1
        cos, sin = (MAX_TURN * angles).cos(), (MAX_TURN * angles).sin()
        turns = torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2)
        shift = MAX_SHIFT * torch.stack(shifts, 1).unsqueeze(1)
        with torch.autocast(pixels.device.type, enabled=False):  # bf16 would blur the positions
            samples = self.samples.view(1, -1, 2).expand(len(pixels), -1, -1)
            grid = torch.baddbmm(shift / self.extent, samples, turns / self.extent)
            grid = grid.view(-1, *self.samples.shape)
            moved = F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
        return torch.baddbmm(shift, self._locate(moved), turns)

    def forward(self, images: Tensor) -> Tensor:
        leading = images.shape[: -len(self.shape)]
        if not self.training:
            return self.linear(self.keypoints(images).reshape(*leading, -1) / POSITION_STD)
        points = self._keypoints_of_moved(pixels := self._planes(images))
        self.redrawing_loss = self.painter.loss(points, pixels).view(leading[0], -1).mean(1)
        features = points.flatten(1) / POSITION_STD
        # The same noise as `ChunkedDt.jittered` adds to vectors.
        scales = 2 * self.input_noise * torch.rand_like(features[:, :1])
        return self.linear(features + scales * torch.randn_like(features)).view(*leading, -1)


def take_redrawing_loss(model: nn.Module) -> Tensor | None:
    """Return the weighted loss (B,) of the model's last training pass, as a mean over cameras."""
    losses = []
    for part in model.modules():
        if isinstance(part, KeypointEncoder) and part.redrawing_loss is not None:
            losses.append(part.redrawing_loss)
            part.redrawing_loss = None
    return REDRAWING_WEIGHT * torch.stack(losses).mean(0) if losses else None
