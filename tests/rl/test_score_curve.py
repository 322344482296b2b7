"""Runs evaluate during training by default where that is cheap, and end as they would without."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dt_cnt
from dt_cnt.agent import read_model
from dt_cnt.runs import Run
from dt_cnt.training import score_curve
from tests.gym import SHORT
from tests.helpers import ROOT


def test_a_cheap_run_gets_a_curve_and_the_same_result(monkeypatch):
    monkeypatch.setattr(score_curve, "MIN_UPDATES", 10)
    chosen = SHORT | {"env": "CartPole-v1", "transitions": 300, "steps": 10, "cnt": True}
    chosen |= {"eval.max_steps": 2, "train.log_every": 2}
    results = [
        dt_cnt.train_gym(chosen | {"out": out} | more) | {"run": "", "training_seconds": 0}
        for out, more in {"curve": {}, "end": {"eval_every": 10}}.items()
    ]
    assert results[0] == results[1]
    weights = [load_file(Path(out, "model.safetensors")) for out in ("curve", "end")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    for out, updates in {"curve": [2, 4, 6, 8, 10], "end": [10]}.items():
        assert [x["update"] for x in Run(out).read_metrics() if "score@" in str(x)] == updates


@pytest.mark.parametrize(
    ("updates", "env", "evaluation", "interval"),
    [
        (3000, {}, {}, 600),
        (3010, {}, {}, 650),
        (999, {"max_steps": 10}, {}, None),
        (3000, {"max_steps": 1000}, {}, None),
        (3000, {"max_steps": None}, {}, None),
        (3000, {"entry_point": "my_robot:Arm"}, {}, None),
        (3000, {}, {"episodes": 0}, None),
        (3000, {}, {"targets": (1, 2)}, None),
        (3000, {}, {"sample_steps": 10}, None),
        (3000, {}, {"sample_steps": 10, "execute": 10}, 600),
    ],
)
def test_what_counts_as_cheap(updates, env, evaluation, interval):
    card = read_model(ROOT / "tests/released/v5/gym")[1]
    env = {"entry_point": "gymnasium.envs.some:Task", "max_steps": 500, "wrappers": ()} | env
    evaluation = {"episodes": 10, "max_steps": None, "targets": (), "sample_steps": 1} | evaluation
    environment = card.environment.model_copy(
        update={"env": card.environment.env.model_copy(update=env)}
    )
    card = card.model_copy(
        update={"environment": environment, "eval": card.eval.model_copy(update=evaluation)}
    )
    assert score_curve.cheap_interval(card, updates, 50) == interval
