"""The emulator's settings when data was recorded. Rollouts use the same settings."""

from pydantic import BaseModel, ConfigDict, Field

FRAME_SIZE = 84
FRAME_SHAPE = (FRAME_SIZE, FRAME_SIZE)
FRAME_STACK = 4
STEP_LIMIT = 27_000  # 30 minutes of game time


class Emulation(BaseModel):
    """An emulator protocol. The defaults are those of the DQN replay data set.

    Under every protocol a step is four emulator frames, the actions are the game's minimal set,
    nothing presses FIRE on reset, and losing a life does not end the game.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    # Sticky actions: the probability, at each emulator frame, that the previous action repeats.
    sticky: float = Field(default=0.25, ge=0, le=1)
    # A game starts after 0 to this many idle emulator frames.
    noop_max: int = Field(default=0, ge=0)
    max_steps: int = Field(default=STEP_LIMIT, ge=1)
    # If true, a frame is the pixelwise maximum of the step's last two screens, not the last alone.
    max_pool: bool = True
