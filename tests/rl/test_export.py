"""The exported policy, run by onnxruntime, against torch's."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import dt_cnt
from dt_cnt.evaluation.policy import rollout_generator
from examples.play_onnx import TYPES
from tests.helpers import ROOT, TINY

LIVELY = {"cnt": True, "cnt.init": "xavier", "optim.lr": 0.02, "out": "run", "model.layers": 1}


def compare(cli, *flags, **style):
    """Play a whole game with torch, and show the graph the same. Return the number of steps."""
    assert cli("export-policy", "run", "--out=a.onnx", *flags)[0] == 0
    assert str(ROOT).encode() not in Path("a.onnx").read_bytes()
    policy, env = dt_cnt.load_policy("run", folded=True, **style), dt_cnt.make_env("run")
    session, noise = onnxruntime.InferenceSession("a.onnx"), rollout_generator(3)
    given = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    pasts = [name for name in given if name.startswith("past/")]
    policy.reset(2, seed=3)
    given["target"][...], seen, reward, done, found = 2, env.reset(seed=3)[0], 0, False, []
    while not done:
        given["observation"][...], given["reward"][...] = seen, reward
        if "noise" in given:
            given["noise"][...] = torch.randn(given["noise"].shape, generator=noise)
        first, *state = session.run(None, given)
        given["last_action"][...] = action = policy.act(seen, reward)
        np.testing.assert_allclose(
            first, action if np.ndim(action) else policy.probabilities, atol=1e-4, rtol=0
        )
        given |= dict(zip(pasts, state, strict=True))
        seen, reward, terminated, truncated, _ = env.step(action)
        done, found = terminated or truncated, [*found, first]
    assert np.ptp(found, axis=0).max() > 0.01
    return len(found)


@pytest.mark.parametrize(
    "scaling",
    [
        {"eval.sharpen": 2.5, "eval.epsilon": 0.01},
        {"encoder": "objects", "model.returns": "thousands"},
    ],
)
def test_a_whole_game_of_atari_with_the_hint_folded_in(scaling, store_path, cli):
    dt_cnt.train_atari(TINY | LIVELY | scaling | {"data": store_path, "model.layers": 2})
    assert compare(cli, "--temperature=0.2", temperature=0.2) > 100
    assert b"modulation" not in Path("a.onnx").read_bytes()
    script = (
        "import sys; sys.modules['torch'] = None; from examples.play_onnx import play\n"
        "import ale_py, gymnasium; from gymnasium.wrappers import AtariPreprocessing\n"
        "env = gymnasium.make('ALE/Breakout-v5', frameskip=1, max_episode_steps=200)\n"
        "print(play(sys.argv[1], AtariPreprocessing(env, noop_max=0), 5))"
    )
    out = subprocess.check_output(
        [sys.executable, "-c", script, Path("a.onnx").resolve()], cwd=ROOT
    )
    assert float(out) >= 0


def test_an_own_recurrent_policy_with_cnt(cli):
    name = "examples.recurrent:Recurrent"
    dt_cnt.train_gym(TINY | LIVELY | {"env": "CartPole-v1", "transitions": 50, "model": name})
    assert compare(cli, "--model", name, model=name) > 5


def test_sampling_continuous_actions(cli):
    dt_cnt.train_gym(
        TINY | LIVELY | {"env": "Pendulum-v1", "transitions": 50, "model.tokens": "mujoco"}
    )
    assert compare(cli, "--sample-steps=2", sample_steps=2) == 200


@pytest.mark.parametrize(
    "kind", [{"preset": "demos"}, pytest.param({"critic": True}, marks=pytest.mark.long)], ids=str
)
def test_plans_are_drawn_and_chosen_as_in_torch(kind, cli):
    chosen = {"env": "Pendulum-v1", "chunk": 4} | kind
    dt_cnt.train_gym(
        TINY | LIVELY | chosen | {"sample_steps": 2, "optim.lr": 1e-4, "transitions": 1200}
    )
    assert compare(cli, "--execute=3", execute=3) == 200


def test_a_transformers_chunks_of_discrete_actions(cli):
    dt_cnt.train_gym(TINY | LIVELY | {"env": "CartPole-v1", "transitions": 50, "chunk": 4})
    assert compare(cli) > 5


@pytest.mark.parametrize("policy", ["cql", "examples.one_step:OneStep"])
def test_algorithms_with_a_critic(policy, cli):
    chosen = {"env": "CartPole-v1", "transitions": 50, "policy": policy, "out": "run"}
    dt_cnt.train_gym(TINY | chosen)
    assert compare(cli, "--temperature=1", "--policy", policy, temperature=1, policy=policy) > 5


@pytest.mark.parametrize(
    ("flag", "cause"), [("--out=a.pt", ".onnx"), ("--sample-steps=2", "continuous")]
)
def test_mistakes(flag, cause, trained, refused):
    assert cause in refused("export-policy", trained, flag)
