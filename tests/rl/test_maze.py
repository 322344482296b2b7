"""The rebuilt Maze2D, against its physics in closed form and D4RL's published facts."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import dt_cnt
from dt_cnt.envs.gym import maze
from tests.gym import TRAIN, save, trained_on
from tests.studies.fakes import table

UMAZE = "dt_cnt/Maze2D-umaze-v0"


def test_a_push_moves_the_ball_as_its_mass_and_damping_say():
    env = gymnasium.make(UMAZE)
    before, after = env.reset(seed=0)[0], env.step(np.array([0.5, -3], "f4"))[0]
    mass = 1000 * 4 / 3 * np.pi * 0.1**3
    speed = (mass * before[2:] + 0.01 * 100 * np.array([0.5, -1])) / (mass + 0.01)
    assert_allclose(after, [*(before[:2] + 0.01 * speed), *speed], atol=1e-6)


def test_the_walls_hold():
    env = gymnasium.make(UMAZE)
    env.reset(seed=0)
    assert [env.step(np.array([1, 0], "f4"))[0] for _ in range(200)][-1][0] in (
        pytest.approx(wall, abs=0.01) for wall in (1.2, 3.2)
    )


def test_the_controller_that_made_the_data_reaches_the_goal():
    class Controller:
        def reset(self, target_return, seed):
            self.maze, self.way = maze.Maze("umaze"), None

        def act(self, seen, reward):
            if self.way is None:
                self.way = list(self.maze.waypoints(seen[:2], (1, 1), np.random.default_rng(0)))
            if self.way[1:] and np.linalg.norm(seen[:2] - self.way[0]) < 0.1:
                self.way.pop(0)
            return maze.steer(seen, self.way[0]).astype("f4")

    [row] = dt_cnt.evaluate(Controller(), env=UMAZE, seeds=30)["targets"]
    assert row["mean"] > 161.86  # D4RL's expert, which has noise on its actions


def test_the_data_is_one_walk_with_episodes_as_long_as_the_published_ones(cli):
    whole = "--set=eval.max_steps=none"
    assert cli(*TRAIN, "--env", UMAZE, "--transitions=30000", "--out=run", whole)[0] == 0
    episodes = list(store := trained_on())
    assert_equal([e.final for e in episodes[:-1]], [e.observations[0] for e in episodes[1:]])
    assert store.lengths.mean() == pytest.approx(1_000_000 / 12_459, rel=0.1)
    assert cli("report", "run")[0] == 0
    [row] = table("gym")
    assert float(row["normalised"]) == pytest.approx((float(row["mean"]) - 23.85) / 1.3801)


def test_a_file_in_d4rls_layout_plays_on_its_scale(cli):
    rng = np.random.default_rng(0)
    columns = {"observations": rng.random((60, 4)), "actions": rng.random((60, 2))}
    columns |= {"rewards": np.zeros(60), "terminals": np.zeros(60), "infos/goal": np.zeros((60, 2))}
    save("maze2d-umaze-sparse-v1.hdf5", columns | {"timeouts": np.arange(60) % 20 == 19})
    assert cli(*TRAIN, "--data=maze2d-umaze-sparse-v1.hdf5", "--env", UMAZE, "--out=run")[0] == 0
    assert "normalised" in json.loads(Path("run/result.json").read_text())["targets"][0]
