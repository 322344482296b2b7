"""Data and commands on which training's defaults must hold."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import dt_cnt
from dt_cnt.agent import read_model
from dt_cnt.algos import timescales
from dt_cnt.models import linear_prior
from tests.gym import SHORT, TRAIN
from tests.helpers import ROOT, TINY, as_flags

BEAR = ROOT.parent / "shared/samples/others/demogen/bear.zarr"
FEW = {"steps": 3, "train.log_every": 3, "model.width": 16, "model.layers": 1}


def test_the_prior_ignores_a_part_with_more_values_than_there_are_steps():
    rng, episodes = np.random.default_rng(0), []
    for _ in range(3):
        state, cloud = rng.normal(size=(40, 4)), rng.normal(size=(40, 128, 6))
        episodes.append(({"state": state, "cloud": cloud}, state + rng.normal(0, 0.1, (40, 4))))
    dt_cnt.write_store("x.h5", episodes)
    result = dt_cnt.train_gym(FEW | {"data": "x.h5", "chunk": 1})
    assert result["heldout_loss"] < 2 * result["loss"] < 4
    assert result["heldout_error"] == pytest.approx(0.1, rel=0.3)  # the actions' noise


def test_the_prior_on_a_real_point_cloud():
    if not BEAR.exists():
        pytest.skip("the real samples of data are not part of the project, and are absent here")
    result = dt_cnt.train_gym(FEW | {"data": BEAR})
    assert result["heldout_loss"] < 2 * result["loss"] < 4


def test_with_enough_rows_the_prior_is_plain_ridge_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 5))
    y = x @ rng.normal(size=(5, 2)) + rng.normal(0, 0.3, (500, 2))
    weights, errors = linear_prior.fit(torch.tensor(x), torch.tensor(y), torch.ones(5))
    np.testing.assert_allclose(weights, np.linalg.lstsq(x, y)[0], atol=0.01)
    np.testing.assert_allclose(errors, 0.3, rtol=0.1)


def drive(rate, lag=0, words=True, obeys=True):
    """A light switches at that rate, and the throttle follows it `lag` steps later."""
    rng, rows = np.random.default_rng(0), ["episode,obs_km,obs_light,action,reward"]
    for episode in range(30):
        green, other = (rng.random((2, 60 + lag)) < rate).cumsum(1) % 2
        for t in range(60):
            light = ("red", "green")[green[t + lag]] if words else green[t + lag] + 0.5
            rows.append(
                f"{episode},{t / 10},{light},{0.05 + 0.9 * (green if obeys else other)[t]},0"
            )
    Path("log.csv").write_text("\n".join(rows))
    return {"data": "log.csv", "eval_episodes": 0}


def test_a_planner_answers_every_change_of_a_word():
    run = dt_cnt.train_gym(
        drive(0.5) | FEW | {"preset": "demos", "steps": 150, "optim.warmup_targets": 0}
    )
    policy, lights = dt_cnt.load_policy(run["run"]), np.random.default_rng(1).random(40) < 0.5
    policy.reset(seed=0)
    seen = (
        {"obs_km": t / 10, "obs_light": ("red", "green")[x]} for t, x in enumerate(lights.tolist())
    )
    assert [policy.act(one)[0] > 0.5 for one in seen] == lights.tolist()


@pytest.mark.parametrize(
    ("how", "steps"),
    [({}, 1), ({"words": False}, 1), ({"lag": 2}, 3), ({"obeys": False}, 8)],
    ids=str,
)
def test_a_plan_lasts_no_longer_than_the_data_takes_to_answer_a_rare_switch(how, steps, cli):
    drive(0.02, **how)
    assert cli("prepare-data", "import", "log.csv", "--out=x.h5")[0] == 0
    assert timescales.steps_to_react(dt_cnt.open_store("x.h5"), 8) == steps


def test_nor_does_a_critics_chunk():
    run = dt_cnt.train_gym(drive(0.02) | FEW | {"critic": True})["run"]
    assert read_model(run)[1].model.chunk == 1


def test_the_folder_and_an_own_model_are_enough_to_resume(store_path, cli):
    own = "--out=run", "--model=examples.recurrent:Recurrent"
    assert cli("train-atari", *as_flags(TINY), "--data", store_path, "--cnt", *own)[0] == 0
    Path("run/result.json").unlink()
    code, out, _ = cli("train-atari", *own)
    assert (code, "Resuming from update 6 of 6" in out) == (0, True)


SLIPS = """
import dt_cnt, torch

class Sound(dt_cnt.Algorithm):
    def build(self):
        return torch.nn.ModuleList(dt_cnt.state_network(self.spec, 2) for _ in range(2))
    def act(self, model, states):
        return model[0](states)
    def losses(self, phase, model, batch, hint):
        return {"bc": model[0](batch.states).square().sum(-1)}

class Slip(Sound):
    %s
"""


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("def losses(s, *a): return {'bc': super().losses(*a)['bc'].mean()}", "for each step"),
        ("def losses(s, *a): return {'bc': 0.0}", "not a float"),
        ("def losses(s, *a): return super().losses(*a)['bc']", "dict of named losses"),
        ("def losses(s, *a): return {'bc': super().losses(*a)['bc'].detach()}", "a gradient"),
        ("def optimisers(s, model): return {'other': model[1]}", "'other' has a gradient"),
        ("def optimisers(s, model): return model", "optimisers() must return a dict"),
        ("def optimisers(s, model): return {'a': model.parameters()}", "not a generator"),
        ("def phases(s, update): return ['actor'] if update else None", "names 'actor'"),
        ("def phases(s, update): return 'model'", "a list of names"),
        ("def act(s, model, states): return model[0](states)[..., :1]", "each of the 2 actions"),
        ("def act(s, model, states): return model[0](states).argmax(-1)", "a logit for each"),
        ("losses = dt_cnt.Algorithm.losses", "must define losses()"),
    ],
)
def test_a_slip_in_an_own_algorithm_gets_one_line(method, cause, own_code, cli):
    own_code(slips=SLIPS % method)
    dt_cnt.write_store("x.h5", [(np.arange(6.0), np.arange(6) % 2, np.ones(6))])
    code, _, error = cli(*TRAIN, "--data=x.h5", "--policy=slips:Slip")
    assert (code, len(error.splitlines()), cause in error) == (2, 1, True), error


def test_a_critic_is_not_called_the_baseline_nor_a_file_none(cli):
    drive(0.5)
    out = cli(*TRAIN, "--data=log.csv", "--critic", "--set=eval_episodes=0", "--out=run")[1]
    assert "Preset: quick; policy critic; seed 0" in out
    assert cli("runs", "run")[1].splitlines()[1].split()[:5] == [
        "run",
        "gym",
        "log.csv",
        "critic",
        "0",
    ]
    with pytest.raises(dt_cnt.DivergedError):
        dt_cnt.train_gym(
            SHORT | {"data": "log.csv", "policy": "dt", "optim.lr": 1e30, "out": "bad"}
        )
    assert json.loads(Path("bad/config.json").read_text())["settings"]["env"] is None
    assert "1 of log.csv, baseline." in cli("report", "bad")[1]
