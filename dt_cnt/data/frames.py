"""From the console's screen to the 84x84 frame that an agent sees."""

import cv2
import numpy as np

from dt_cnt.data.protocol import FRAME_SHAPE


def shrink(screen: np.ndarray) -> np.ndarray:
    """Resize a grey screen by area, as DQN replay did. Bilinear resizing gives other bytes."""
    return cv2.resize(screen, FRAME_SHAPE, interpolation=cv2.INTER_AREA)
