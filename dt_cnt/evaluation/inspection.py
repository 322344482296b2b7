"""Drawing what an agent attends to, and its action probabilities, on the frames of a video."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dt_cnt.agent import Agent
from dt_cnt.data.spaces import Nest
from dt_cnt.evaluation.attention import Attended, attention_of
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.evaluation.rollout import Rollout
from dt_cnt.models.object_finder import CROP

HEAT, OBJECT, ANCHOR, TAKEN, NOT_TAKEN = "#ff3000", "#808080", "#00ffff", "#208020", "#505050"
MAX_OPACITY = 0.7  # of the heat map
ROW_HEIGHT, MAX_BARS, BARS_IN_ONE_COLUMN = 11, 32, 6


def _overlaid(picture: Image.Image, seen: Attended) -> Image.Image:
    """Draw on a picture of the same view as `seen.image`, which may have any size."""
    opacity = Image.fromarray((255 * MAX_OPACITY * seen.heat).astype(np.uint8)).resize(picture.size)
    picture = Image.composite(Image.new("RGB", picture.size, HEAT), picture, opacity)
    scale, half = np.divide(picture.size[::-1], seen.heat.shape), np.divide(CROP, 2)
    for centres, colour in (seen.objects, OBJECT), (seen.anchors, ANCHOR):
        for centre in centres + 0.5:
            (top, left), (bottom, right) = (centre - half) * scale, (centre + half) * scale
            ImageDraw.Draw(picture).rectangle((left, top, right, bottom), outline=colour)
    return picture


def _bars(rows: Sequence[tuple[str, float, str]], width: int) -> Image.Image:
    """Draw each (label, length from 0 to 1, colour) as a bar behind its label."""
    columns = 1 if len(rows) <= BARS_IN_ONE_COLUMN else 2
    per_column, span = -(-len(rows) // columns), width // columns
    picture = Image.new("RGB", (width, per_column * ROW_HEIGHT))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default_imagefont()
    for number, (label, length, colour) in enumerate(rows):
        left, top = number // per_column * span, number % per_column * ROW_HEIGHT
        draw.rectangle((left, top, left + length * (span - 2), top + ROW_HEIGHT - 2), colour)
        draw.text((left + 2, top - 1), label, "white", font)
    return picture


class Inspector:
    def __init__(self, agent: Agent, config: EvalConfig, rollout: Rollout, env: Any) -> None:
        self.attention, self.rollout = attention_of(agent, config, rollout), rollout
        self.card, self.is_atari = agent.card, agent.card.task == "atari"
        space = agent.card.spaces.action
        self.choices = [space.choice(index) for index in range(space.n)]
        names = [action.name for action in env.action_set] if self.is_atari else self.choices
        self.names = [str(name).encode("ascii", "replace").decode() for name in names]

    def _rows(self, step: int) -> list[tuple[str, float, str]]:
        action, outputs = self.rollout.moves[step][0], np.array(self.rollout.outputs[step])
        if not self.choices:  # continuous: a bar spans the range of the data's actions
            centre, scale = map(np.array, self.card.action_range)
            lengths = ((outputs - centre) / np.where(scale > 0, scale, 1) / 2 + 0.5).clip(0, 1)
            values = zip(np.ravel(action), lengths, strict=True)
            return [(f"{value:.3g}", length, TAKEN) for value, length in values][:MAX_BARS]
        shown = np.sort(np.argsort(-outputs, kind="stable")[:MAX_BARS])
        taken = [np.array_equal(choice, action) for choice in self.choices]
        return [(self.names[i], outputs[i], TAKEN if taken[i] else NOT_TAKEN) for i in shown]

    def annotated(
        self, screen: np.ndarray, step: int, observation: Nest, reward: float
    ) -> np.ndarray:
        """Add the step's attention and actions to a rendered screen."""
        views = self.attention.look(observation, reward, self.rollout.moves[step][0])
        picture = Image.fromarray(screen)
        if self.is_atari:  # the frame is the screen itself, only smaller and grey
            pictures = [_overlaid(picture, views[0])]
        else:
            pictures = [picture]
            for view in views:
                height, width = view.heat.shape
                size = max(width * picture.height // height, 1), picture.height
                enlarged = Image.fromarray(view.image).resize(size, Image.Resampling.NEAREST)
                pictures.append(_overlaid(enlarged, view))
        top = np.hstack(list(map(np.asarray, pictures)))
        return np.vstack([top, np.asarray(_bars(self._rows(step), top.shape[1]))])
