"""A task with two good paths round an obstacle. The mean of the two actions runs into it."""

from typing import Any

import gymnasium
import numpy as np

ID = "dt_cnt/Obstacle-v0"
STEPS = 12  # each moves the point one row forward
SPEED = 0.1  # sideways, at an action of 1
WALL_ROWS, WALL_REACH = (4, 5, 6), 0.3  # the wall covers |x| < WALL_REACH in these rows
GOAL_REACH = 0.15


class Obstacle(gymnasium.Env[np.ndarray, np.ndarray]):
    """The agent sees a point's position, and steers it sideways. Reaching the goal pays 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode, self.x, self.row = render_mode, 0.0, 0
        self.observation_space = gymnasium.spaces.Box(-2, 2, (2,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def _observation(self) -> np.ndarray:
        return np.array([self.x, self.row / STEPS], np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.x, self.row = self.np_random.uniform(-0.01, 0.01), 0
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.x, self.row = self.x + SPEED * float(np.clip(action[0], -1, 1)), self.row + 1
        crashed = self.row in WALL_ROWS and abs(self.x) < WALL_REACH
        arrived = self.row == STEPS and abs(self.x) < GOAL_REACH
        return self._observation(), float(arrived), crashed or self.row == STEPS, False, {}

    def render(self) -> Any:
        x, rows = np.meshgrid(np.linspace(-0.7, 0.7, 168), np.linspace(STEPS + 1, -1, 168))
        picture = np.full((168, 168, 3), 255, np.uint8)
        picture[(rows > WALL_ROWS[0]) & (rows < WALL_ROWS[-1]) & (abs(x) < WALL_REACH)] = 90
        picture[(abs(rows - STEPS) < 0.2) & (abs(x) < GOAL_REACH)] = 0, 158, 115
        picture[np.hypot((rows - self.row) * SPEED, x - self.x) < 0.03] = 213, 94, 0
        return picture
