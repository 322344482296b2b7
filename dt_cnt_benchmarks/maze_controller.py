"""Score the mazes' scripted controller, which knows the map, as a yardstick for learned policies.

It is the controller that recorded the data, here without action noise and always sent to the goal.
"""

from collections import deque

import numpy as np

import dt_cnt
from dt_cnt.envs.gym import maze

EPISODES = 100  # as in studies/gym-critic.toml, so the starts are the same


class Controller:
    def __init__(self, layout: str) -> None:
        self.maze = maze.Maze(layout)

    def reset(self, target_return: float | None = None, seed: int = 0) -> None:
        self.waypoints: deque[np.ndarray] = deque()
        self.rng = np.random.default_rng(seed)

    def act(self, observation: np.ndarray, reward: float) -> np.ndarray:
        position, (row, column) = observation[:2], self.maze.goal
        if not self.waypoints:
            self.waypoints.extend(self.maze.waypoints(position, (row, column), self.rng))
        arrived = np.linalg.norm(position - self.waypoints[0]) < maze.WAYPOINT_REACH
        if arrived and len(self.waypoints) > 1:
            self.waypoints.popleft()
        return maze.steer(observation, self.waypoints[0]).astype(np.float32)


if __name__ == "__main__":
    for env, layout in maze.IDS.items():
        [row] = dt_cnt.evaluate(Controller(layout), env=env, seeds=EPISODES)["targets"]
        random, expert = maze.LAYOUTS[layout].references
        print(f"{layout}: {100 * (row['mean'] - random) / (expert - random):.1f} on D4RL's scale")
