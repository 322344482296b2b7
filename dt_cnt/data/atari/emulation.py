"""How the emulator was run when data was recorded, and so how to run it for play."""

from pydantic import BaseModel, ConfigDict, Field

FRAME_SIZE = 84
FRAME_SHAPE = (FRAME_SIZE, FRAME_SIZE)
FRAME_STACK = 4
STEP_LIMIT = 27_000  # 30 minutes of play


class Emulation(BaseModel):
    """The defaults are those of DQN replay.

    Under every protocol a step is four emulator frames, the actions are the game's minimal set,
    nothing presses FIRE on reset, and losing a life does not end the game.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    # The chance, each emulator frame, that the old action stays.
    sticky: float = Field(default=0.25, ge=0, le=1)
    # A game starts after 0 to this many idle emulator frames.
    noop_max: int = Field(default=0, ge=0)
    max_steps: int = Field(default=STEP_LIMIT, ge=1)
    # A frame is the maximum of the step's last two screens, or else the last alone.
    max_pool: bool = True
