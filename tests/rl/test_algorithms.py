"""IQL, TD3+BC and a user's own algorithm. tests/conformance holds their losses to d3rlpy's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import dt_cnt
from dt_cnt import config
from dt_cnt.engine.loop import Loop
from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.training.resolver import apply_preset
from tests.gym import SHORT, TRAIN
from tests.helpers import assert_same_run
from tests.studies.fakes import table

OWN = "examples.one_step:OneStep"
PENDULUM = SHORT | {"env": "Pendulum-v1", "transitions": 400}


@pytest.mark.parametrize(
    ("policy", "continuous"), [("iql", False), ("iql", True), ("td3bc", True), (OWN, False)]
)
def test_it_gives_up_a_small_reward_for_a_larger_one_later(policy, continuous):
    """The data acts at random. Going right in state 0 pays only in the step after."""
    rng, episodes = np.random.default_rng(0), []
    for first, second in (
        rng.uniform(-1, 1, (200, 2)) if continuous else rng.integers(2, size=(200, 2))
    ):
        right = ([[0.0], [1.0 + first]], [first, second], [0, 1.0 + first], True)
        episodes.append(right if first > 0 else ([[0.0]], [first], [0.3], True))
    dt_cnt.write_store("x.h5", episodes)
    chosen = {"data": "x.h5", "policy": policy, "steps": 300, "batch_size": 64, "model.width": 32}
    chosen |= {"eval_episodes": 0, "optim.lr": 0.01}
    chosen |= {} if policy == OWN else {f"{policy}.target_rate": 0.1}
    agent = dt_cnt.load_policy(dt_cnt.train_gym(chosen)["run"], policy=policy, temperature=1)
    agent.reset()
    action = agent.act([0.0])
    assert action > 0.2 if continuous else agent.probabilities[1] > 0.85


@pytest.mark.parametrize("policy", ["td3bc", OWN, "chunked-bc"])
def test_several_optimisers_and_the_demos_preset_resume_exactly(policy, monkeypatch):
    chosen, update = PENDULUM | {"policy": policy, "steps": 7, "train.log_every": 2}, Loop.update
    chosen |= {"preset": "demos"} if policy == "chunked-bc" else {}
    dt_cnt.train_gym(chosen | {"out": "whole"})

    def stop_after_three(loop):
        if loop.state.update == 3:
            raise KeyboardInterrupt
        update(loop)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "update", stop_after_three)
        with pytest.raises(KeyboardInterrupt):
            dt_cnt.train_gym(chosen | {"out": "stopped"})
    result = dt_cnt.train_gym(chosen | {"out": "stopped"})
    assert_same_run("whole", "stopped")
    assert ("actor_loss" in result) == (policy != "chunked-bc")


def test_td3bcs_actor_and_targets_move_every_second_update():
    dt_cnt.train_gym(PENDULUM | {"policy": "td3bc", "steps": 3, "keep_every": 1, "out": "run"})
    models = [dt_cnt.load_policy("run", update=n).model for n in (1, 2, 3)]
    for name, still in ("critics", False), ("actor", True), ("target_critics", True):
        a, b, c = (next(getattr(model, name).parameters()) for model in models)
        assert (torch.equal(a, b), torch.equal(b, c)) == (still, False)


def test_an_own_algorithm_has_settings_and_stands_in_reports(cli, refused):
    for policy in ("iql", OWN):
        run = dt_cnt.train_gym(PENDULUM | {"policy": policy})["run"]
    saved = json.loads(Path(run, "config.json").read_text())["settings"]
    assert saved["algorithm"] == {"discount": 0.95, "greed": 3}
    assert f"--policy {OWN}" in refused("eval-rollout", run)
    assert cli("report", "runs")[0] == 0
    assert set(table("summary")[0]) == {"task", "seeds", "IQL", "OneStep"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--policy={OWN} --set=algorithm.gred=2", "Did you mean algorithm.greed?"),
        ("--policy=iql --set=iql.expectile=2", "iql.expectile"),
        ("--policy=iql --cnt", "has no CNT"),
        ("--policy=td3bc", "needs continuous actions"),
        ("--policy=examples.parts:Flat", "no subclass of dt_cnt.Algorithm"),
    ],
)
def test_mistakes(flags, cause, cli):
    code, _, error = cli(*TRAIN, "--env=CartPole-v1", "--transitions=20", *flags.split())
    assert (code, cause in error) == (2, True), error


def test_the_transformers_recipes_leave_cqls_alone():
    overlays = [AtariSettings.read(Path("convolutions.toml")), {"model.policy": "cql"}]
    user = config.merged(config.for_policy(overlays), "quick") | {"game": "Breakout"}
    found, _ = apply_preset(AtariSettings, "quick", user)
    assert (found.train.steps, found.optim.lr, found.optim.weight_decay) == (6000, 1e-3, 0)
    assert apply_preset(AtariSettings, "paper", user)[0].eval.protocol == "data"


def test_play_runs_the_weights_as_a_fused_optimiser_has_left_them(trained):
    policy, frame = dt_cnt.load_policy(trained, folded=True), np.zeros((84, 84), np.uint8)
    policy.reset(seed=0)
    policy.act(frame)
    before = policy.probabilities
    for weight in policy.model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.Adam(policy.model.parameters(), 0.1, fused=True).step()
    fresh = dt_cnt.load_policy(trained, folded=True)
    fresh.model.load_state_dict(policy.model.state_dict())
    for one in (policy, fresh):
        one.reset(seed=0)
        one.act(frame)
    assert policy.probabilities.tolist() == fresh.probabilities.tolist() != before.tolist()


def test_a_run_without_accelerators_plays_without_them(store_path):
    run = dt_cnt.train_atari(SHORT | {"data": store_path, "train.fast": False})["run"]
    assert not any(".fast." in type(m).__module__ for m in dt_cnt.load_policy(run).model.modules())
