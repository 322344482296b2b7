"""An agent is scored in the task that was recorded."""

import json
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import wrappers
from numpy.testing import assert_allclose, assert_equal

import dt_cnt
from tests.gym import SHORT, TRAIN, flat, play, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
UNPLAYED = SHORT | {"eval_episodes": 0, "out": "run"}


def record(env, way="write_store", **about):
    if way == "write_store":
        return dt_cnt.write_store("x.h5", list(play(env, 1)), env=env).path
    list(play(collector := minari.DataCollector(env), 1))
    collector.create_dataset("mine-v0", **about)
    return "mine-v0"


def assert_same_task(ours, theirs):
    assert_equal(list(play(ours, 1)), list(play(theirs, 1)))


@pytest.mark.parametrize("way", ["write_store", "minari"])
def test_gymnasiums_wrappers_are_applied(way):
    def make():
        env = wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1.0, 1.0)
        return wrappers.ClipReward(wrappers.FrameStackObservation(env, 2), -3, 0)

    dt_cnt.train_gym(UNPLAYED | {"data": record(make(), way)})
    assert_same_task(dt_cnt.make_env("run", max_steps=200), make())


def test_with_another_wrapper_play_waits_for_the_task_to_be_named(cli, refused):
    data = record(wrappers.TransformReward(gymnasium.make("Pendulum-v1"), abs))
    assert "TransformReward" in refused(*TRAIN, "--data", data)
    assert cli(*TRAIN, "--data", data, "--env=Pendulum-v1")[0] == 0


@pytest.mark.parametrize("name", ["Pendulum", "Pendulum-v1"])
def test_naming_the_environment_keeps_its_options(name):
    dt_cnt.train_gym(UNPLAYED | {"data": record(gymnasium.make("Pendulum-v1", g=2.0)), "env": name})
    assert dt_cnt.make_env("run").unwrapped.g == dt_cnt.make_env("run", env=name).unwrapped.g == 2


def test_data_with_other_bounds_is_refused(refused):
    env = gymnasium.make("Pendulum-v1")
    env.action_space = gymnasium.spaces.Box(-1, 1, (1,))
    assert "from -1.0 to 1.0, not from -2.0 to 2.0" in refused(*TRAIN, "--data", record(env))


def test_reference_scores_hold_in_their_own_task_alone():
    data = record(gymnasium.make("CartPole-v1"), "minari", ref_min_score=0.0, ref_max_score=50.0)
    dt_cnt.train_gym(UNPLAYED | {"data": data})

    def row(**where):
        return dt_cnt.evaluate("run", seeds=1, **where)["targets"][0]

    assert row()["normalised"] == pytest.approx(2 * row()["mean"])
    assert "normalised" not in row(env="CartPole-v0")
    assert "normalised" not in row(env_args={"sutton_barto_reward": True})


def test_arguments_for_the_environment_are_kept_with_the_run_and_the_store(cli):
    save("x.npz", flat(list(play(gymnasium.make("Pendulum-v1"), 1))))
    named = "--env=Pendulum-v1", "--env-args", "g=2.5"
    assert cli("prepare-data", "import", "x.npz", "--out=x.h5", *named)[0] == 0
    assert cli(*TRAIN, "--data=x.npz", "--out=a", *named)[0] == 0
    assert cli(*TRAIN, "--data=x.h5", "--out=b")[0] == 0
    assert [dt_cnt.make_env(run).unwrapped.g for run in "ab"] == [2.5, 2.5]


def test_an_ordinary_time_limit_is_no_cut():
    dt_cnt.train_gym(UNPLAYED | {"data": record(gymnasium.make("Pendulum-v1"))})
    cuts = [dt_cnt.evaluate("run", seeds=1, max_steps=n)["targets"][0]["cut"] for n in (None, 9)]
    assert cuts == [[False], [True]]


def test_a_controller_is_scored_by_the_same_rules():
    class Lean:
        def reset(self, target_return, seed):
            pass

        def act(self, observation, reward):
            return int(observation[2] > 0)

    env, expected = gymnasium.make("CartPole-v1"), []
    for seed in range(3):
        seen, steps, over = env.reset(seed=seed)[0], 0, False
        while not over:
            (seen, _, over, *_), steps = env.step(Lean().act(seen, 0)), steps + 1
        expected.append(steps)
    assert dt_cnt.evaluate(Lean(), env="CartPole-v1", seeds=3)["targets"][0]["returns"] == expected


def test_minari_lists_our_export_and_makes_its_environment(cli):
    env = wrappers.RescaleAction(gymnasium.make("Pendulum-v1", g=2.0), -1.0, 1.0)
    assert cli("prepare-data", "export", record(env), "--to=minari", "--out=minari/me/a-v0")[0] == 0
    assert list(minari.list_local_datasets()) == ["me/a-v0"]
    theirs = minari.load_dataset("me/a-v0").recover_environment()
    assert_allclose(next(play(theirs))[2], next(play(env))[2], rtol=1e-5)


def test_a_minari_id_is_imported_with_env_and_its_requirements_are_named(cli):
    data = record(gymnasium.make("Pendulum-v1"), "minari", requirements=["gymnasium<0.1"])
    assert cli("prepare-data", "import", data, "--env=Pendulum-v1", "--out=y.h5")[0] == 0
    assert "recorded with gymnasium<0.1" in cli(*TRAIN, "--data=y.h5")[1]


class Broken(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, np.array([REWARDS.pop()]), not REWARDS, False, {}


REWARDS = []
gymnasium.register("Broken-v0", Broken, disable_env_checker=True)


def test_a_reward_may_be_an_array_of_one_and_a_nan_is_blamed_on_the_environment():
    dt_cnt.write_store("x.h5", [([0, 1], [0, 1], [0, 1])], env="Broken-v0")
    REWARDS[:] = 1.0, 2.0
    dt_cnt.train_gym(SHORT | {"data": "x.h5", "out": "run"})
    assert json.loads(Path("run/result.json").read_text())["targets"][0]["mean"] == 3
    REWARDS[:] = 1.0, np.nan
    with pytest.raises(dt_cnt.UserError, match="environment's reward"):
        dt_cnt.evaluate("run", seeds=1)


class Switches(gymnasium.Env):
    """It pays 1 for the one setting of its switches that `action_space` draws under seed 0."""

    observation_space = gymnasium.spaces.Discrete(1)

    def __init__(self, binary):
        several = gymnasium.spaces.MultiDiscrete([2, 3], start=[5, -1], seed=0)
        self.action_space = gymnasium.spaces.MultiBinary(3, seed=0) if binary else several
        self.right = self.action_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, float(np.array_equal(action, self.right)), True, False, {}


gymnasium.register("Switches-v0", f"{__name__}:Switches")


@pytest.mark.parametrize("binary", [False, True])
def test_actions_of_several_choices(binary):
    env = gymnasium.make("Switches-v0", binary=binary)
    list(play(collector := minari.DataCollector(env), 40))
    collector.create_dataset("mine-v0")
    chosen = {"policy": "cql", "cql.alpha": 0, "steps": 60, "optim.lr": 0.02, "batch_size": 32}
    assert dt_cnt.train_gym(SHORT | chosen | {"data": "mine-v0"})["targets"][0]["returns"] == [1]
