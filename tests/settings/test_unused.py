"""A setting that the run would ignore is refused, and one that it reads is not."""

from pathlib import Path

import numpy as np
import pytest

import dt_cnt
from dt_cnt.studies.study import read_study

PONG, CARTPOLE = ("train-atari", "--game=Pong"), ("train-gym", "--env=CartPole-v1")


@pytest.mark.parametrize(
    ("command", "setting", "ignoring", "reading"),
    [
        (PONG, "model.tokens=mujoco", "--model=mlp", "--chunk=2"),
        (PONG, "model.heads=2", "--policy=cql", "--critic"),
        (PONG, "model.heads=2", "--model=mlp", "--model=examples.recurrent:Recurrent"),
        (PONG, "model.returns=raw", "--policy=bc", "--policy=dt"),
        (PONG, "cnt.noise=laplace", "--method=baseline", "--method=only-noise"),
        (PONG, "iql.expectile=0.9", "--policy=cql", "--policy=iql"),
        (PONG, "algorithm.greed=2", "--policy=dt", "--policy=examples.one_step:OneStep"),
        (PONG, "eval.targets=5", "--policy=iql", "--chunk=2"),
        (PONG, "optim.betas=[0,0]", "--optimiser=examples.parts:nesterov", "--optimiser=muon"),
        (PONG, "loss=examples.parts:smoothed", "--policy=iql", "--policy=cql"),
        (CARTPOLE, "model.channels=[4,4,4]", "--policy=dt", "--policy=examples.one_step:OneStep"),
        (CARTPOLE, "model.layers=3", "--policy=fqi", "--policy=iql"),
    ],
)
def test_a_setting_is_refused_only_where_it_is_ignored(
    command, setting, ignoring, reading, cli, refused
):
    command = *command, f"--set={setting}"
    assert f"would ignore {setting.partition('=')[0]}" in refused(*command, ignoring)
    assert not list(Path().iterdir())
    assert cli(*command, reading, "--dry-run")[0] == 0
    assert cli(*command, ignoring, "--allow-unused", "--dry-run")[0] == 0


def test_the_data_decides_once_it_is_read_and_a_saved_run_is_never_refused():
    rng = np.random.default_rng(0)
    steps = {"actions": np.arange(12) % 2, "rewards": np.ones(12), "terminals": np.arange(12) == 11}
    np.savez("vectors.npz", observations=rng.normal(size=(12, 3)), **steps)
    np.savez("images.npz", observations=rng.integers(256, size=(12, 8, 8), dtype=np.uint8), **steps)
    given = {"model.channels": [2, 2, 2], "steps": 1, "batch_size": 2, "eval_episodes": 0}
    dt_cnt.train_gym(given | {"data": "images.npz"})
    given["data"] = "vectors.npz"
    with pytest.raises(dt_cnt.UserError, match="only if the observations include images"):
        dt_cnt.train_gym(given)
    result = dt_cnt.train_gym(given | {"allow_unused": True})
    assert dt_cnt.train_gym(given) == result


def test_a_study_may_share_a_setting_that_only_some_of_its_runs_read(cli):
    Path("s.toml").write_text(
        'command = "train-atari"\n[settings]\ngame = "Pong"\ncnt.width = 8\n'
        '[grid]\nmethod = ["baseline", "cnt"]'
    )
    assert cli("sweep", "s.toml", "--dry-run")[0] == 0
    baseline = read_study(Path("s.toml")).points[0].arguments()
    assert cli(*baseline[baseline.index("train-atari") :], "--dry-run")[0] == 0
