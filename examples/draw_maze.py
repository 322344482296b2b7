"""Draw a maze's data, and an actor-critic's paths over its Q-value of standing still.

python examples/draw_maze.py runs/NAME data/Maze2D-umaze-v0-scripted-v2-1000000-seed0.h5 maze.png
"""

import itertools
import sys

import matplotlib.pyplot as plt
import numpy as np
import torch

import dt_cnt

EPISODES = 12
POINTS = 20  # grid points along each side of a maze cell, at which the Q-value is drawn


@torch.no_grad()
def draw(run: str, data: str, out: str) -> None:
    policy, env = dt_cnt.load_policy(run), dt_cnt.make_env(run)
    walls = env.unwrapped.walls
    size = 9, 4.2 * walls.shape[0] / walls.shape[1] + 0.4
    figure, (left, right) = plt.subplots(1, 2, figsize=size, layout="constrained")
    for episode in itertools.islice(dt_cnt.open_store(data), 150):
        left.plot(episode.observations[:, 1], episode.observations[:, 0], linewidth=0.6)
    for seed in range(EPISODES):
        policy.reset(seed=seed)
        path, truncated = [env.reset(seed=seed)[0]], False
        while not truncated:
            observation, _, _, truncated, _ = env.step(policy.act(path[-1]))
            path.append(observation)
        right.plot(*np.array(path)[:, 1::-1].T, color="white", linewidth=0.9)
        right.plot(*path[0][1::-1], "wo", markersize=3)
    positions = np.mgrid[: POINTS * walls.shape[0], : POINTS * walls.shape[1]] / POINTS - 0.7
    states = torch.tensor(np.dstack([*positions, *(0 * positions)]), dtype=torch.float32)
    critics = policy.model.get_submodule("critics")
    still = torch.zeros(*states.shape[:2], critics.get_parameter("action_weight").shape[1])
    values = np.ma.array(
        critics(states, still).amin(0), mask=np.kron(walls, np.ones((POINTS,) * 2))
    )
    extent = -0.7, walls.shape[1] - 0.7, walls.shape[0] - 0.7, -0.7
    for panel, title in (left, "The data"), (right, "The agent, and its value"):
        panel.imshow(walls, cmap="Greys", vmax=1.5, extent=extent)
        panel.plot(*env.unwrapped.goal[::-1], "*", color="#d55e00", markersize=12)
        panel.set(title=title, xticks=[], yticks=[])
    right.imshow(values, extent=extent)
    figure.savefig(out, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    draw(*sys.argv[1:])
