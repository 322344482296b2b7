"""What a command says, and what the user's own code says, belongs to the experiment."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import dt_cnt
from dt_cnt.vision import splits
from tests.gym import SHORT, TRAIN
from tests.helpers import TINY, as_flags
from tests.vision import writers

CARTPOLE = {"env": "CartPole-v1", "transitions": 30}
STUDY = """command = "train-gym"
[settings]
env = "CartPole-v1"
transitions = 30
steps = 2
eval_episodes = 0
{more}
[grid]
arm = [{{ name = "control" }}]
"""


def updates(folder="runs"):
    found = Path(folder).rglob("result.json")
    return sorted(json.loads(path.read_text())["update"] for path in found)


def test_a_smoke_test_of_a_study_does_not_stand_for_it(cli):
    Path("s.toml").write_text(STUDY.format(more=""))
    assert cli("sweep", "s.toml", "--set", "optim.lr=0.1", "steps=1")[0] == 0
    assert cli("sweep", "s.toml")[0] == 0
    assert updates() == [1, 2]


def test_a_line_deleted_from_a_study_is_refused(cli):
    Path("s.toml").write_text(STUDY.format(more="optim.lr = 0.1"))
    assert cli("sweep", "s.toml")[0] == 0
    Path("s.toml").write_text(STUDY.format(more=""))
    code, _, error = cli("sweep", "s.toml")
    assert (code, "optim.lr = 0.1" in error) == (2, True)


@pytest.mark.parametrize("dropped", ["--cnt", "--seed=3", "--config=c.toml"])
def test_a_dropped_flag_is_refused_and_the_folder_alone_resumes(dropped, store_path, cli, refused):
    Path("c.toml").write_text("optim.lr = 0.1")
    command = "train-atari", *as_flags(TINY), "--data", store_path, "--out=run"
    assert cli(*command, dropped)[0] == 0
    assert "leaves that out" in refused(*command)
    assert "finished already" in cli("train-atari", "--out=run", "--device=cpu")[1]


NET = """import torch
{top}
class Net(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, returns_to_go, states, actions, first_step):
        {inside}
        return self.layer(states) * gain()
"""
WAYS = {  # in which a number reaches the model
    "alias": ("import helper\nh = [helper]\ndef gain(): return h[0].gain()", ""),
    "closure": ("gain = (lambda x: lambda: x.real)(complex(NUMBER))", ""),
    "tensor": ("T = torch.tensor(NUMBER)\ndef gain(): return T", ""),
    "object": ("class O: pass\no = O()\no.x = NUMBER\ndef gain(): return o.x", ""),
    "inner import": ("", "from helper import gain"),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_is_a_new_run_however_it_is_reached_and_a_comment_is_not(way, own_code):
    def run(number, comment=""):
        net = NET.format(top=WAYS[way][0], inside=WAYS[way][1]).replace("NUMBER", str(number))
        own_code(net=net + comment, helper=f"def gain(): return {number}")
        return dt_cnt.train_gym(TINY | CARTPOLE | {"model": "net:Net"})["run"]

    assert run(1.0) == run(1.0, "# a remark") != run(2.0)


@pytest.mark.parametrize(
    "path", ["'maps/gain.txt'", "f'maps/{NAME}.txt'", "Path(__file__).parent / 'maps' / 'gain.txt'"]
)
def test_a_file_that_own_code_reads_counts_too_and_one_that_it_writes_does_not(path, own_code):
    top = f"from pathlib import Path\nNAME = 'gain'\ndef gain(): return float(open({path}).read())"
    own_code(net=NET.format(top=top, inside="open('net.log', 'a').write('called')"))
    Path("maps").mkdir()
    Path("maps/gain.txt").write_text("1")
    result = dt_cnt.train_gym(config := TINY | CARTPOLE | {"model": "net:Net"})
    assert dt_cnt.train_gym(config) == result
    Path("maps/gain.txt").write_text("2")
    with pytest.raises(dt_cnt.UserError, match=r"gain\.txt has changed"):
        dt_cnt.train_gym(config)


def test_an_old_result_is_not_returned_if_its_code_reads_an_unknown_file(own_code):
    top = "def gain(): return float(open('gain' + '.txt').read())"
    own_code(net=NET.format(top=top, inside=""))
    Path("gain.txt").write_text("1")
    dt_cnt.train_gym(config := TINY | CARTPOLE | {"model": "net:Net"})
    with pytest.raises(dt_cnt.UserError, match=r"net\.py reads a file that may have changed"):
        dt_cnt.train_gym(config)


TASK = """import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
class Task(CartPoleEnv):
    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, {}, *rest
gymnasium.registry.pop("Own-v0", None)
gymnasium.register("Own-v0", "task:Task")
"""


def test_an_edit_to_an_own_environments_reward_is_a_new_run(own_code):
    dt_cnt.write_store("x.h5", [(np.zeros((3, 4)), [0, 1, 0], [1, 1, 1])])
    config, scores = SHORT | {"data": "x.h5", "env": "task:Own-v0", "eval.max_steps": 3}, []
    for reward in (1, 2):
        own_code(task=TASK.format(reward))
        scores.append(dt_cnt.train_gym(config)["targets"][0]["mean"])
    assert scores == [3, 6]


@pytest.mark.parametrize("column", ["observations", "rewards"])
def test_a_store_that_was_edited_in_place_is_other_data(column, cli, refused):
    dt_cnt.write_store("x.h5", [(np.zeros((3, 4)), [0, 1, 0], [1, 1, 1])], env="CartPole-v1")
    assert cli(*TRAIN, "--data=x.h5")[0] == 0
    with h5py.File("x.h5", "r+") as file:
        file[column][1] += 1
    assert "other data" in refused(*TRAIN, "--data=x.h5")


def test_every_image_of_a_large_set_counts():
    same, other = (str(writers.put(Path(name), name.encode())) for name in ("a.png", "b.png"))
    split = splits.Streamed([same] * 7 + [other] + [same] * 50_192, torch.zeros(50_200).long(), 16)
    before = split.fingerprint()
    Path(other).write_bytes(b"c.png")
    assert split.fingerprint() != before
