"""Rescaling or shifting an observation or an action changes nothing."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dt_cnt
from examples import play_onnx
from tests.helpers import TINY

CHOSEN = TINY | {"steps": 8, "optim.lr": 0.01, "model.layers": 1, "model.dropout": 0}
RNG = np.random.default_rng(0)
SEEN, TAKEN = RNG.uniform(-1, 1, (2, 6, 8, 2))  # six episodes of eight steps
UNITS = st.sampled_from([(1.7e9, 1), (48.8566, 5e-5), (20, 1), (0, 1e6), (0, 1e-6), (-3e4, 700)])
PLAIN = 0, 1


def train(folder, of_seen=PLAIN, of_taken=PLAIN, env=None, **more):
    steps = of_seen[0] + of_seen[1] * SEEN, of_taken[0] + of_taken[1] * TAKEN, TAKEN[..., 0]
    dt_cnt.write_store(f"{folder}.h5", list(zip(*steps, strict=True)), env=env)
    dt_cnt.train_gym(CHOSEN | {"data": f"{folder}.h5", "out": folder} | more)
    return folder


def actions(run, of_seen=PLAIN, of_taken=PLAIN):
    """Return them in the plain units."""
    policy = dt_cnt.load_policy(run, folded=True)
    policy.reset(1, seed=0)
    found = np.array([policy.act(of_seen[0] + of_seen[1] * seen) for seen in SEEN[0]])
    return (found - of_taken[0]) / of_taken[1]


@pytest.mark.parametrize("chosen", [{"cnt": True}, {"policy": "td3bc"}], ids=str)
@settings(max_examples=5)
@given(UNITS, UNITS)
def test_the_same_agent_comes_of_any_units(chosen, tmp_path_factory, of_seen, of_taken):
    folder = tmp_path_factory.mktemp("units")
    expected = actions(train(folder / "plain", **chosen))
    assert np.ptp(expected, axis=0).min() > 0.02
    run = train(folder / "other", of_seen, of_taken, **chosen)
    assert_allclose(actions(run, of_seen, of_taken), expected, atol=2e-3)


def test_the_export_keeps_what_float32_would_round_away(cli):
    run = train("run", (1.7e9, 1), (48.8566, 5e-5))
    assert cli("export-policy", run)[0] == 0
    session = onnxruntime.InferenceSession("run/model.onnx")
    given = {i.name: np.zeros(i.shape, play_onnx.TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    given["target"][...], given["observation"][...] = 1, 1.7e9 + SEEN[0, 0]
    found = (session.run(None, given)[0] - 48.8566) / 5e-5
    assert_allclose(found, actions(train("plain"))[0], atol=2e-3)


def test_wide_bounds_change_nothing():
    env = gymnasium.make("Pendulum-v1")
    env.observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    env.action_space = gymnasium.spaces.Box(-1e6, 1e6, (2,))
    assert_allclose(actions(train("wide", env=env)), actions(train("plain")), atol=1e-4)


def test_a_run_that_starts_from_another_follows_a_shift_of_the_observations():
    first = train("first")
    expected = actions(train("same", init_from=first))
    found = actions(train("shifted", (20, 1), init_from=first), (20, 1))
    assert_allclose(found, expected, atol=2e-3)


def test_a_run_that_starts_from_another_first_acts_as_that_did():
    first = train("first", of_taken=(80, 10))
    second = train("second", of_taken=(90, 25), init_from=first, **{"optim.lr": 1e-12})
    assert_allclose(actions(second), actions(first), rtol=1e-5)


def test_whole_numbers_are_chosen_within_the_datas_range_in_play_and_in_the_export(cli):
    class Setpoints:
        chosen = set()

        def reset(self, seed):
            self.steps = 0
            return SEEN[0, 0], {}

        def step(self, action):
            self.chosen.add(action)
            self.steps += 1
            return SEEN[0, 0], 0.0, self.steps == 200, False, {}

    dt_cnt.write_store("x.h5", [(SEEN[0], [18, 19, 20, 21, 22, 23, 24, 18], np.zeros(8))])
    policy = dt_cnt.load_policy(dt_cnt.train_gym(CHOSEN | {"data": "x.h5", "out": "run"})["run"])
    policy.reset(seed=0)
    assert {policy.act(SEEN[0, 0]) for _ in range(200)} == set(range(18, 25))
    assert cli("export-policy", "run")[0] == 0
    play_onnx.play("run/model.onnx", Setpoints(), 0)
    assert Setpoints.chosen == set(range(18, 25))
