"""Converting the console's screen to the 84x84 grey frame that an agent sees."""

import cv2
import numpy as np

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK
from dt_cnt.errors import UserError

MAX_SCREEN_BYTES = 250 * 160 * 3  # the largest screen
CHANNELS_FIRST = (1, *FRAME_SHAPE), (FRAME_STACK, *FRAME_SHAPE)  # the shapes of frame stacks
CHANNELS_LAST = (*FRAME_SHAPE, 1), (*FRAME_SHAPE, FRAME_STACK)


def resize_screen(screen: np.ndarray) -> np.ndarray:
    """Resize a grey screen by area, as DQN replay did. Bilinear resizing gives other bytes."""
    return cv2.resize(screen, FRAME_SHAPE, interpolation=cv2.INTER_AREA)


def single_frames(observations: np.ndarray, where: object) -> np.ndarray:
    """Return unstacked frames (T, 84, 84), given frames, frame stacks or full-size screens."""
    shape = observations.shape[1:]
    if observations.dtype == np.uint8:
        if shape == FRAME_SHAPE:
            return observations
        if shape in CHANNELS_FIRST:
            return observations[:, -1]  # a stack ends with its newest frame
        if shape in CHANNELS_LAST:
            return observations[..., -1]
        if is_screen(shape):
            colour = len(shape) == 3
            grey = (cv2.cvtColor(s, cv2.COLOR_RGB2GRAY) if colour else s for s in observations)
            return np.stack([resize_screen(screen) for screen in grey])
    raise UserError(
        f"{where} has observations of shape {shape} and type {observations.dtype}. Expected uint8 "
        "84x84 frames, stacks of four, or 210x160 screens."
    )


def is_screen(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and 210 <= shape[0] <= 250 and shape[1:] in ((160,), (160, 3))


def looks_like_frames(shape: tuple[int, ...]) -> bool:
    return shape in (FRAME_SHAPE, *CHANNELS_FIRST, *CHANNELS_LAST) or is_screen(shape)
