"""Data of any Gymnasium task, as other tools write it."""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

import dt_cnt
from dt_cnt.data.spaces import mapped
from tests.gym import TRAIN, contents, flat, play, save, trained_on
from tests.helpers import assert_same_episodes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Mixed(gymnasium.Env):
    """Every kind of observation at once, and a Box with uneven bounds."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=4, render_mode=None):
        self.length, self.render_mode = length, render_mode
        inner = spaces.Dict(
            {"mode": spaces.Discrete(3, start=-1), "grid": spaces.Box(-1, 1, (2, 2))}
        )
        self.observation_space = spaces.Dict(
            {"camera": spaces.Box(0, 255, (9, 12, 3), np.uint8), "arm.state": inner}
        )
        self.action_space = spaces.Box(
            np.array([2.0, -np.inf]), np.array([2.5, np.inf]), dtype=np.float64
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        return (
            self.observation_space.sample(),
            float(action[1]),
            self.steps == self.length,
            False,
            {},
        )

    def render(self):
        return np.random.default_rng(self.steps).integers(256, size=(41, 51, 3), dtype=np.uint8)


gymnasium.register("Mixed-v0", f"{__name__}:Mixed")


def collect(name, **options):
    import minari

    env = minari.DataCollector(gymnasium.make(name, **options))
    played = list(play(env))
    env.create_dataset("mine/random-v0", ref_min_score=-100.0, ref_max_score=100.0)
    return played


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "FrozenLake-v1", "Mixed-v0"])
def test_minaris_own_recording_comes_back_value_for_value_and_trains(name, cli):
    played = collect(name, **{"length": 5} if name == "Mixed-v0" else {})
    assert cli(*TRAIN, "--data=mine/random-v0", "--cnt", "--out=run")[0] == 0
    assert_equal(contents(trained_on()), played)
    [row] = json.loads(Path("run/result.json").read_text())["targets"]
    assert row["normalised"] == pytest.approx((row["mean"] + 100) / 2)
    assert name != "Mixed-v0" or row["steps"] == [5]  # it plays with the data's options


def test_raw_images_in_a_dict_of_minari_are_read(cli):
    import minari

    env = gymnasium.make("Mixed-v0")
    env.observation_space["camera"] = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    played = list(play(env := minari.DataCollector(env, jpeg_encoding=False)))
    env.create_dataset("raw-v0")
    assert cli("prepare-data", "import", "raw-v0", "--out=x.h5")[0] == 0
    assert_equal(contents(dt_cnt.open_store("x.h5")), played)


def test_a_dict_task_films_exports_and_returns_through_minari(cli):
    import minari
    import onnxruntime

    played = list(play(env := gymnasium.make("Mixed-v0")))
    store = dt_cnt.write_store("x.h5", played, env=env)
    assert cli(*TRAIN, "--data=x.h5", "--out=run", "--set=model.gaussian=true")[0] == 0
    assert cli("eval-rollout", "run", "--seeds=1", "--video=a.gif")[::2] == (0, "")
    assert cli("export-policy", "run")[::2] == (0, "")
    names = {i.name for i in onnxruntime.InferenceSession("run/model.onnx").get_inputs()}
    assert {"observation/camera", "observation/arm.state/mode", "noise"} < names
    assert cli("prepare-data", "export", "x.h5", "--to=minari", "--out=minari/back-v0")[0] == 0
    theirs = minari.load_dataset("back-v0")
    assert_equal(
        [
            (mapped(lambda o: o[:-1], e.observations), e.actions, e.rewards, e.terminations[-1])
            for e in theirs
        ],
        played,
    )
    assert cli("prepare-data", "import", "minari/back-v0", "--env=Mixed-v0", "--out=y.h5")[0] == 0
    assert dt_cnt.open_store("y.h5").fingerprint == store.fingerprint
    assert "Dict(" in cli("prepare-data", "info", "y.h5")[1]
    assert "The fingerprint matches" in cli("prepare-data", "verify", "y.h5")[1]


def test_an_atari_store_returns_through_minari(store_path, cli):
    import minari

    assert cli("prepare-data", "export", store_path, "--to=minari", "--out=minari/a-v0")[0] == 0
    store, theirs = dt_cnt.open_store(store_path), minari.load_dataset("a-v0")
    assert_equal([e.observations[:-1] for e in theirs], [e.frames for e in store])
    assert cli("prepare-data", "import", "minari", "--out=back.h5")[0] == 0
    assert_same_episodes(back := dt_cnt.open_store("back.h5"), store)
    assert (back.protocol, back.rewards_clipped) == (store.protocol, False)


@pytest.fixture
def swings():
    return list(play(gymnasium.make("Pendulum-v1")))


@pytest.mark.parametrize("path", ["x.hdf5", "x.npz"])
@pytest.mark.parametrize("quirk", ["columns of floats", "no timeouts", "unfinished", "unclipped"])
def test_d4rls_layout_as_real_files_have_it(path, quirk, swings, cli):
    if quirk == "unclipped":  # and float64, with a constant column
        swings = [
            (o.astype("f8") * [1, 0, 1], 9 * a.astype("f8"), r, over) for o, a, r, over in swings
        ]
    columns = flat(swings) | {"infos/goal": np.zeros(3)}
    if quirk == "columns of floats":
        columns |= {k: 1.0 * columns[k][:, None] for k in ("rewards", "terminals", "timeouts")}
    if quirk in ("no timeouts", "unfinished"):
        columns = {k: np.concatenate([v, v[:50]]) for k, v in columns.items()}
    save(path, {k: v for k, v in columns.items() if (k, quirk) != ("timeouts", "no timeouts")})
    code, out, _ = cli(*TRAIN, "--env=Pendulum-v1", "--data", path, "--out=run")
    assert code == 0
    assert_equal(contents(trained_on()), swings)
    assert ("last 50 steps" in out) == (quirk in ("no timeouts", "unfinished"))


def test_the_real_hopper_file(real_sample, cli):
    path = real_sample.parent / "mujoco/hopper-expert.hdf5"
    assert cli(*TRAIN, "--data", path, "--eval-episodes=0", "--out=run")[0] == 0
    assert trained_on().returns == pytest.approx(3717, abs=1)


def with_nan(steps):
    return np.where(np.arange(len(steps))[:, None] == 203, np.nan, steps)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("observations", with_nan, "observations of the episode from step 200 of"),
        ("actions", with_nan, "row 204 of actions is missing"),
        ("observations", lambda x: x[:, :2], "float32 (2,), but should be vector (3,)"),
        ("actions", lambda x: x[1:], "equally long"),
        ("terminals", lambda x: x + 2, "terminals is neither true nor false"),
        ("rewards", lambda x: x.astype(object), "pickled"),
        ("actions", None, "which columns hold the action"),
    ],
)
def test_bad_data_gets_one_message(name, change, cause, swings, refused):
    columns = flat(swings)
    column = columns.pop(name)
    save("x.npz", columns | ({name: change(column)} if change else {}))
    assert cause in refused(*TRAIN, "--env=Pendulum-v1", "--data=x.npz")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            "--data=x.h5 --env=CartPole-v1",
            "are vector (3,), but those of CartPole-v1 are vector (4,)",
        ),
        ("--data=x.h5 --env=Blackjack-v1", "Tuple("),
        ("--data=x.h5 --env=Pendulm-v1", "Did you mean: `Pendulum`?"),
        ("--data=nowhere/x-v0", "nor is it a Minari id"),
        ("--env=Acrobot-v1", "built-in data only for"),
        ("--data=x.h5 --env=Pendulum-v1 --policy=cql", "discrete actions"),
        ("--data=x.h5 --env=Pendulum-v1 --sample-steps=5", "never saw a noisy target"),
        ("--data=x.h5 --env=Pendulum-v1 --sample-steps=5 --method=cnt-plus", "cnt.anneal=0"),
    ],
)
def test_mistakes_are_refused_before_training(flags, cause, swings, refused):
    dt_cnt.write_store("x.h5", swings)
    assert cause in refused(*TRAIN, *flags.split())
    assert not list(Path().rglob("config.json"))


def test_the_number_of_actions_comes_from_the_environment(cli):
    dt_cnt.write_store("x.h5", [(np.ones((3, 6)), [0, 1, 0], [0, 0, 1])], env="Acrobot-v1")
    assert cli(*TRAIN, "--data=x.h5", "--out=run")[0] == 0
    assert dt_cnt.load_policy("run").model.head.out_features == 3


@pytest.mark.parametrize("way", ["id", "no version", "module", "environment", "through Minari"])
def test_play_ends_at_the_environments_step_limit(way, swings, cli):
    ids = {"no version": "Pendulum", "module": "gymnasium:Pendulum-v1"}
    env = gymnasium.make("Pendulum-v1") if way == "environment" else ids.get(way, "Pendulum-v1")
    dt_cnt.write_store(data := "x.h5", swings, env=env)
    if way == "through Minari":
        assert cli("prepare-data", "export", data, "--to=minari", "--out=minari/back-v0")[0] == 0
        data = "minari/back-v0"
    run = dt_cnt.train_gym({"data": data, "steps": 1, "eval_episodes": 0})["run"]
    played = dt_cnt.evaluate(run, seeds=1, env=env if way == "module" else None)
    assert played["targets"][0]["steps"] == [200]


def test_each_command_refuses_the_others_data(store_path, swings, refused):
    dt_cnt.write_store("x.h5", swings)
    assert "train-gym takes it" in refused("train-atari", "--game=Pong", "--data=x.h5")
    assert "train-atari takes that" in refused(*TRAIN, "--data", store_path)


def test_only_the_env_flag_causes_an_import(swings, cli, refused, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_tasks.py").write_text("")
    dt_cnt.write_store("x.h5", swings, env="my_tasks:Pendulum-v1")
    assert "never causes an import" in refused(*TRAIN, "--data=x.h5")
    assert "my_tasks" not in sys.modules
    assert cli(*TRAIN, "--data=x.h5", "--env=my_tasks:Pendulum-v1", "--out=run")[0] == 0
    del sys.modules["my_tasks"]
    Path("run/result.json").unlink()
    for command in ("eval-rollout", "run"), ("train-gym", "--out=run"):
        assert "never causes an import" in refused(*command)
    assert "my_tasks" not in sys.modules
    assert (
        cli("eval-rollout", "run", "--env=my_tasks:Pendulum-v1", "--seeds=1", "--max-steps=3")[0]
        == 0
    )
    del sys.modules["my_tasks"]
