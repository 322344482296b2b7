"""Maze2D, rebuilt from D4RL's constants (Fu et al. 2020): a ball must reach a goal, and stay."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from dt_cnt.data.episode import Episode

Cell = tuple[int, int]
GOAL_REACH, WAYPOINT_REACH, MAX_SPEED, RADIUS = 0.5, 0.1, 5.0, 0.1
ORIGIN = 1.2  # the ball's offset. The walls' is 1, so cell c spans positions c - 0.7 to c + 0.3
PIXELS = 24  # per cell, when rendering


class Layout(NamedTuple):
    rows: str  # "#" is a wall, and "G" the goal
    steps: int  # the time limit of a rollout
    transitions: int  # the size of D4RL's published data
    references: tuple[float, float]  # D4RL's random and expert returns


UMAZE = "##### #GOO# ###O# #OOO# #####"
MEDIUM = "######## #OO##OO# #OO#OOO# ##OOO### #OO#OOO# #O#OO#O# #OOO#OG# ########"
LARGE = """############ #OOOO#OOOOO# #O##O#O#O#O# #OOOOOO#OOO# #O####O###O# #OO#O#OOOOO#
    ##O#O#O#O### #OO#OOO#OGO# ############"""
LAYOUTS = {
    "umaze": Layout(UMAZE, 300, 1_000_000, (23.85, 161.86)),
    "medium": Layout(MEDIUM, 600, 2_000_000, (13.13, 277.39)),
    "large": Layout(LARGE, 800, 4_000_000, (6.7, 273.99)),
}
IDS = {f"dt_cnt/Maze2D-{name}-v0": name for name in LAYOUTS}

WORLD = """<mujoco>
  <option timestep="0.01" gravity="0 0 0" integrator="Euler"/>
  <default><joint type="slide" damping="1"/><geom margin="0.002" condim="1"/></default>
  <worldbody>
    <body pos="{origin} {origin} 0">
      <geom size="{radius}" density="1000"/>
      <joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/>
    </body>
    {walls}
  </worldbody>
  <actuator>
    <motor joint="x" gear="100" ctrlrange="-1 1"/><motor joint="y" gear="100" ctrlrange="-1 1"/>
  </actuator>
</mujoco>"""


class Maze(gymnasium.Env[np.ndarray, np.ndarray]):
    """The agent sees a ball's position and velocity, and pushes it. A step near the goal pays 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 100}

    def __init__(self, layout: str, render_mode: str | None = None) -> None:
        import mujoco

        self.layout, self.render_mode, self._advance = LAYOUTS[layout], render_mode, mujoco.mj_step
        grid = np.array([list(row) for row in self.layout.rows.split()])
        self.walls, self.goal = grid == "#", np.argwhere(grid == "G")[0]
        self.free: list[Cell] = [(r, c) for r, c in np.argwhere(~self.walls).tolist()]
        box = '<geom type="box" size="0.5 0.5 0.2" pos="{} {} 0"/>'
        walls = "".join(box.format(r + 1, c + 1) for r, c in np.argwhere(self.walls))
        world = WORLD.format(origin=ORIGIN, radius=RADIUS, walls=walls)
        self._model = mujoco.MjModel.from_xml_string(world)
        self._data = mujoco.MjData(self._model)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def _observation(self) -> np.ndarray:
        return np.concatenate([self._data.qpos, self._data.qvel], dtype=np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        rng, data = self.np_random, self._data
        data.qpos = self.free[rng.integers(len(self.free))] + rng.uniform(-0.1, 0.1, 2)
        data.qvel, data.qacc_warmstart = rng.normal(0, 0.1, 2), 0
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        data = self._data
        data.qvel, data.ctrl = data.qvel.clip(-MAX_SPEED, MAX_SPEED), action
        self._advance(self._model, data)
        at_goal = abs(complex(*(data.qpos - self.goal))) <= GOAL_REACH
        return self._observation(), float(at_goal), False, False, {}

    def render(self) -> Any:
        places = np.mgrid[: PIXELS * len(self.walls), : PIXELS * self.walls.shape[1]] / PIXELS
        places = np.moveaxis(places, 0, -1) + 0.5 - ORIGIN
        picture = np.full((*places.shape[:2], 3), 255, np.uint8)
        picture[np.linalg.norm(places - self.goal, axis=-1) < GOAL_REACH] = 0, 158, 115
        picture[self.walls.repeat(PIXELS, 0).repeat(PIXELS, 1)] = 90
        picture[np.linalg.norm(places - self._data.qpos, axis=-1) < 1.5 * RADIUS] = 213, 94, 0
        return picture

    def waypoints(self, place: np.ndarray, goal: Cell, rng: np.random.Generator) -> np.ndarray:
        """Return the cells of the shortest path. All but the last are moved by a little noise."""
        towards_goal, queue = {goal: goal}, deque([goal])
        while queue:
            r, c = cell = queue.popleft()
            for neighbour in (r + 1, c), (r - 1, c), (r, c + 1), (r, c - 1):
                if not self.walls[neighbour] and neighbour not in towards_goal:
                    towards_goal[neighbour] = cell
                    queue.append(neighbour)
        path = [towards_goal[min(self.free, key=lambda cell: abs(complex(*(place - cell))))]]
        while path[-1] != goal:
            path.append(towards_goal[path[-1]])
        return path - np.vstack([rng.uniform(0, 0.2, (len(path) - 1, 2)), [0, 0]])


def steer(state: np.ndarray, waypoint: np.ndarray) -> np.ndarray:
    return (10 * (waypoint - state[:2]) - state[2:]).clip(-1, 1)


def walk(env: Any, transitions: int, rng: np.random.Generator) -> Iterator[Episode]:
    """Record one unbroken walk between random cells. Each arrival is a timeout, but no reset."""
    maze: Maze = env.unwrapped
    state = maze.reset(seed=int(rng.integers(2**32, 2**62)))[0]
    while transitions > 0:
        path = deque(maze.waypoints(state[:2], maze.free[rng.integers(len(maze.free))], rng))
        steps, noises = [], rng.normal(0, 0.5, (min(maze.layout.steps, transitions), 2))
        for noise in noises:
            action = (steer(state, path[0]) + noise).clip(-1, 1).astype(np.float32)
            next_state, reward, *_ = maze.step(action)
            steps.append((state, action, reward))
            if abs(complex(*((state := next_state)[:2] - path[0]))) < WAYPOINT_REACH:
                path.popleft()
                if not path:
                    break
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        yield Episode(observations, actions, rewards, False, final=state)
        transitions -= len(steps)
