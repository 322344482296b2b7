"""An Atari encoder that reads a frame as a few objects, and relates them by attention.

DQN's convolutions end in a linear layer over the whole screen, so they must learn "an enemy is just
to my left" anew at every place. Here attention picks two *anchors* among the objects, such as the
player, and every object is read by its offset from them. What is learned at one place then holds at
all. A coarse map of the whole screen shows what is not an object, such as a wall or a road.

Shapes: N is the number of frames, M the number of objects and W the width of an object's features.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.models.object_finder import COARSE, CROP, ObjectFinder, Scene

WIDTH = 64
ANCHORS = 2
READERS = 2  # attention heads that pool the objects, once those have been related to the anchors
SCALES = 1.0, 3.0, 9.0, 27.0  # in pixels; offsets are coded at each
NUMBERS = 19  # that `describe` gives for each object
CONTRAST_UNIT = 64  # grey levels


def describe(scene: Scene) -> Tensor:
    """Return each object's place, velocity and size, as numbers (N, M, NUMBERS) of about size 1."""
    angles = torch.cat([scene.centres / scale for scale in SCALES[1:]], -1)
    place = scene.centres / 24 - 1.75, angles.sin(), angles.cos()
    variances, mass = (scene.sizes + 0.3).log().split(2, -1)
    return torch.cat([*place, scene.velocities, variances - 0.5, mass - 6], -1)


class Attention(nn.Linear):
    """Heads that each weigh the objects. It maps features (N, M, W) to weights (N, heads, M)."""

    def forward(self, x: Tensor, prior: Tensor) -> Tensor:  # type: ignore[override]
        return (2 * super().forward(x) + prior[..., None]).mT.softmax(-1)


class ObjectEncoder(nn.Module):
    """Maps uint8 stacks (..., 4, 84, 84) to features (..., width). It reads the last two frames."""

    def __init__(self, width: int, fast: bool = True) -> None:
        super().__init__()
        self.finder = ObjectFinder(fast)
        self.crop_layer = nn.Linear(math.prod(CROP), WIDTH)
        self.number_layer = nn.Linear(NUMBERS, WIDTH)
        self.anchor_attention = Attention(WIDTH, ANCHORS)
        self.anchor_layer = nn.Linear(ANCHORS * WIDTH, WIDTH)
        self.offset_layer = nn.Linear(ANCHORS * 4 * len(SCALES), WIDTH)
        self.relation = nn.Sequential(nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
        self.reader_attention = Attention(WIDTH, READERS)
        self.map_layer = nn.Linear(COARSE**2, WIDTH)
        self.out = nn.Sequential(
            nn.Linear((ANCHORS + READERS + 2) * WIDTH, 2 * WIDTH),
            nn.LayerNorm(2 * WIDTH),
            nn.ReLU(),
            nn.Linear(2 * WIDTH, width),
        )

    def forward(self, states: Tensor) -> Tensor:
        scene = self.finder(states[..., -2:, :, :].flatten(0, -4))
        screen = F.relu(self.map_layer(scene.coarse_map.flatten(1) / CONTRAST_UNIT))
        features = self.out(torch.cat([self.relate(scene)[0], screen], 1))
        return features.unflatten(0, states.shape[:-3])

    def relate(self, scene: Scene) -> tuple[Tensor, Tensor, Tensor]:
        """Return the objects' pooled features, and the anchors' and the readers' attention."""
        centres, crops = scene.centres, scene.crops / CONTRAST_UNIT
        x = F.relu(self.crop_layer(crops) + self.number_layer(describe(scene)))  # (N, M, W)

        # An anchor is a weighted mean of objects. At first it favours the salient ones.
        absent = -1e4 * ~scene.present
        weights = self.anchor_attention(x, absent + scene.saliency.log1p())
        anchors = (weights @ x).flatten(1)

        # Each object learns of the anchors, and of its offset from each: which side, and how near.
        offsets = (centres[:, :, None] - (weights @ centres)[:, None]).flatten(2)
        offsets = torch.cat([offsets / scale for scale in SCALES], -1)
        coded = torch.cat([offsets.tanh(), (-offsets.square().clamp(max=20)).exp()], -1)
        x = self.relation(x + self.anchor_layer(anchors)[:, None] + 2 * self.offset_layer(coded))

        reading = self.reader_attention(x, absent)
        strongest = (x * scene.present[..., None]).amax(1)
        return torch.cat([anchors, (reading @ x).flatten(1), strongest], 1), weights, reading
