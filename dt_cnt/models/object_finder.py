"""Finding the objects in an Atari frame, from pixels alone and with no knowledge of the game.

A pixel is salient if it differs from the background, more so if it has just changed, and less so if
it varies all the time. Each local maximum of the blurred saliency marks an object, which is the
connected piece of foreground around that maximum. Nothing is learned.

Every operation is an ordinary tensor operation, so it runs on any device and exports to ONNX. The
sums are of whole numbers that float32 holds exactly, so all of those find the same objects.

Shapes: N is the number of frames, and M the number of objects that are kept from each.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_SIZE
from dt_cnt.models import object_masks as masks
from dt_cnt.models.fast.memo import Memo
from dt_cnt.models.fast.tracing import eager_cpu

OBJECTS = 16
CROP = 11, 13  # the rows and columns that are cut out around an object
CONTRAST = 8, 56  # grey levels from the background: less is ignored, and more counts no higher
BLUR = 1, 2, 3, 3, 2, 1  # along a row. Down a column it is 1, 1, 4, 4, 1, 1
GRID = FRAME_SIZE // 2  # the saliency has a cell for each 2x2 pixels
COARSE = FRAME_SIZE // 4  # the coarse map has one for each 4x4 pixels
LEVEL = 16  # the saliency is counted in multiples of this, so that it stays below 2**13
MIN_SALIENCY = 8  # a weaker maximum is no object
FRAMES_FOR_BACKGROUND = 1000
FRAMES_AT_A_TIME = 64  # on a CPU, so that the intermediate results stay in the cache

_measured = Memo()  # every finder shares it, so that a target network finds nothing twice


class Scene(NamedTuple):
    """What was found in each frame. The crops and the map have the background subtracted."""

    centres: Tensor  # (N, M, 2): the row and the column of each centre of mass, in pixels
    velocities: Tensor  # (N, M, 2): how far each has moved since the frame before
    sizes: Tensor  # (N, M, 3): the variance of the mass along each axis, and the mass itself
    saliency: Tensor  # (N, M)
    crops: Tensor  # (N, M, rows * columns): the pixels around each centre
    coarse_map: Tensor  # (N, COARSE, COARSE): the whole frame at a low resolution

    @property
    def present(self) -> Tensor:
        """False (N, M) for the places in the list that hold no object."""
        return self.saliency > MIN_SALIENCY


def background(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's median and std (84, 84), over a sample of frames (N, 84, 84)."""
    sample = frames[:: max(len(frames) // FRAMES_FOR_BACKGROUND, 1)]
    return sample.median(0).values.float(), sample.float().std(0, correction=0)


def _row_filter(kernel: tuple[int, ...], stride: int) -> Tensor:
    """Return the matrix (84, 84 / stride) that filters a row and subsamples it."""
    starts = torch.arange(0, FRAME_SIZE, stride) - (len(kernel) - stride) // 2
    taps = torch.arange(FRAME_SIZE)[:, None] - starts
    return torch.tensor((*kernel, 0.0))[taps.where((taps >= 0) & (taps < len(kernel)), -1)]


def _sum_row_pairs(pixels: Tensor) -> Tensor:
    return pixels[:, ::2] + pixels[:, 1::2]


def _neighbourhood_max(grid: Tensor) -> Tensor:
    """Max-pool (N, H, W) over 3x3 cells. On a CPU this is far faster than `max_pool2d`."""
    x = F.pad(grid, (1, 1, 1, 1))
    x = x[:, :-2].maximum(x[:, 1:-1]).maximum(x[:, 2:])
    return x[..., :-2].maximum(x[..., 1:-1]).maximum(x[..., 2:])


def _padded(frames: Tensor) -> Tensor:
    """Add half a crop on every side. A pixel's coordinates are then its crop's corner."""
    return F.pad(frames, (CROP[1] // 2,) * 2 + (CROP[0] // 2,) * 2)


def _runs(values: Tensor, starts: Tensor, length: int) -> Tensor:
    """Return the `length` values from each start on, as (starts, length)."""
    if torch.compiler.is_exporting():  # ONNX has no views, so `unfold` would copy every run
        return values[starts[:, None] + torch.arange(length)]
    return values.unfold(0, length, 1).index_select(0, starts)


class ObjectFinder(nn.Module):
    median: Tensor  # the background: each pixel's median in the data
    rarity: Tensor  # from 1 for a pixel that varies much, to 8 for one that hardly ever does
    blur: Tensor
    pool: Tensor
    row_starts: Tensor  # of a crop's rows in a flat padded frame, counted from the crop's corner
    powers: Tensor
    middle: Tensor

    def __init__(self, fast: bool = True) -> None:
        super().__init__()
        self.fast = fast
        self.register_buffer("median", torch.zeros(FRAME_SHAPE))
        self.register_buffer("rarity", torch.ones(FRAME_SHAPE))
        self.register_buffer("blur", _row_filter(BLUR, 2))
        self.register_buffer("pool", _row_filter((1, 1, 1, 1), 4))
        self.register_buffer("row_starts", (FRAME_SIZE + CROP[1] - 1) * torch.arange(CROP[0]))
        pixels = torch.cartesian_prod(*map(torch.arange, CROP))  # of a crop
        offsets = pixels - pixels[-1] // 2
        middle = (offsets.abs().amax(1) <= 1).view(CROP).float()
        self.register_buffer("middle", masks.packed(middle))  # the 3x3 pixels at a crop's centre
        # A crop's product with these gives its mass, and the first two moments along each axis.
        self.register_buffer(
            "powers", torch.cat([offsets.T[:1] ** 0, offsets.T, offsets.T**2]) * 1.0
        )

    def fit(self, median: Tensor, std: Tensor) -> None:
        self.median.copy_(median)
        self.rarity.copy_((80 / (std + 10)).round().clamp(min=1))

    def refit(self, other_game: bool, median: Tensor, rarity: Tensor, **_: Tensor) -> bool:
        """For --init-from: use the new data's background if the old one is another game's."""
        if other_game:
            self.median, self.rarity = median, rarity
        return other_game

    def forward(self, pairs: Tensor) -> Scene:
        """Find the objects in the second frame of each uint8 pair (N, 2, 84, 84)."""
        with torch.autocast("cuda" if pairs.is_cuda else "cpu", enabled=False):  # bf16 would round
            # Training and validation meet each frame many times. Rollouts have smaller batches.
            recurring = eager_cpu(pairs) and (self.training or len(pairs) > FRAMES_AT_A_TIME)
            if self.fast and recurring:
                objects = _measured(self._measure, pairs, self.median, self.rarity)
            else:
                objects = self._measure(pairs)
            centres, velocities, sizes, saliency = objects.split([2, 2, 3, 1], -1)
            now = self._foreground(pairs[:, 1])
            crops = self._crops(_padded(now), centres.round().long())
            coarse_map = _sum_row_pairs(_sum_row_pairs(now)).float() @ self.pool / 16
        return Scene(centres, velocities, sizes, saliency[..., 0], crops, coarse_map)

    def _foreground(self, frames: Tensor) -> Tensor:
        # int16 is the faster, but ONNX Runtime lacks some of its operations.
        dtype = torch.float32 if torch.compiler.is_exporting() else torch.int16
        return frames.to(dtype, copy=True).sub_(self.median.to(dtype))

    def _saliency(self, before: Tensor, now: Tensor) -> Tensor:
        """Return the blurred saliency (N, GRID, GRID), given two frames minus the background."""
        contrast = now.abs().clamp_(*CONTRAST).sub_(CONTRAST[0])
        # The minimum leaves out the place that a moving object has just left.
        motion = (now - before).abs_().minimum(contrast)
        pixels = contrast.add_(motion).mul_(self.rarity.to(now.dtype))
        rows = F.pad(_sum_row_pairs(pixels).float() @ self.blur, (0, 0, 1, 1))
        return (rows[:, :-2] + rows[:, 2:]).add_(rows[:, 1:-1], alpha=4).div_(LEVEL).floor_()

    def _maxima(self, saliency: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixels (N, M, 2) of the highest local maxima, and their saliency (N, M)."""
        # Adding each cell's number breaks ties, so that a plateau has only one maximum. The numbers
        # fall, because `topk` is several times slower on a rising sequence.
        numbers = torch.arange(GRID**2, 0, -1, device=saliency.device).view(GRID, GRID).float()
        ranks = numbers.add(saliency, alpha=2048)
        shortfall = _neighbourhood_max(ranks).sub_(ranks).clamp_(max=1)  # 0 at a maximum, else 1
        ranks.addcmul_(saliency, shortfall, value=-2048)  # only the maxima keep their saliency
        best, cells = ranks.flatten(1).topk(OBJECTS)
        return 2 * torch.stack([cells // GRID, cells % GRID], -1), (best / 2048).floor()

    def _crops(self, padded: Tensor, pixels: Tensor) -> Tensor:
        """Return the flat crops (N, M, rows * columns) around the pixels (N, M, 2)."""
        count, height, width = padded.shape
        frames = torch.arange(count, device=padded.device).view(-1, 1, 1)
        corners = (frames * height + pixels[..., :1]) * width + pixels[..., 1:]
        starts = (corners + self.row_starts).flatten()
        return _runs(padded.flatten(), starts, CROP[1]).view(count, OBJECTS, -1).float()

    def _mass(self, padded: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mass of each pixel in the crops (N, M, *CROP), and the mask of any mass."""
        weights = self._crops(padded, pixels).abs_().sub_(CONTRAST[0]).relu_().unflatten(2, CROP)
        return weights, masks.packed(weights)

    def _moments(self, weights: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean offset, the variance and the sum of the mass that the mask covers."""
        moments = F.linear(masks.masked(weights, mask).flatten(2), self.powers)
        mass = moments[..., :1].clamp(min=1)
        mean, square = (moments[..., 1:] / mass).chunk(2, -1)
        return mean, (square - mean**2).relu(), mass

    def _measure(self, pairs: Tensor) -> Tensor:
        """Return each object's centre, velocity, size and saliency, side by side (N, M, 8)."""
        if pairs.is_cpu and len(pairs) > FRAMES_AT_A_TIME:
            return torch.cat(list(map(self._measure, pairs.split(FRAMES_AT_A_TIME))))
        before, now = map(self._foreground, pairs.unbind(1))
        pixels, saliency = self._maxima(self._saliency(before, now))

        # Centre each crop on its object, and then measure the object again.
        padded, centres = _padded(now), pixels.float()
        for _ in range(2):
            pixels = centres.round().long()
            weights, foreground = self._mass(padded, pixels)
            piece = masks.connected(foreground, self.middle)
            offset, variance, mass = self._moments(weights, piece)
            centres = pixels + offset

        # In the frame before, the object is whatever does not overlap one of its neighbours.
        old_weights, old_foreground = self._mass(_padded(before), pixels)
        old_piece = old_foreground ^ masks.connected(old_foreground, foreground ^ piece)
        old_offset, _, old_mass = self._moments(old_weights, old_piece)

        # Several maxima may have moved to the same pixel. Only the first of those is kept.
        places = FRAME_SIZE * pixels[..., 0] + pixels[..., 1]
        repeated = (places[:, :, None] == places[:, None]).float().tril(-1).amax(-1)
        velocities, saliency = (offset - old_offset) * (old_mass > 1), saliency * (1 - repeated)
        return torch.cat([centres, velocities, variance, mass, saliency[..., None]], -1)
