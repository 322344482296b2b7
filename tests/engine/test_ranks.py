"""Several processes, started by the real torchrun."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.run import parse_args
from torch.testing import assert_close

from dt_cnt.cli import flags, train_atari, train_vision
from dt_cnt.runtime.distributed import World
from tests.helpers import ROOT, TINY, as_flags, assert_same_run, lines, wait_until
from tests.vision import writers

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(script, *arguments):
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *local, "--nproc-per-node=2"]
    return subprocess.Popen(
        [*command, ROOT / "scripts" / script, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
    )


def finish(process):
    out, error = process.communicate()
    assert process.returncode == 0, error
    return out


def gradients(folder):
    """After one update, Adam's first moment is a fixed multiple of the gradient."""
    state = torch.load(Path(folder, "checkpoint.pt"))["optimisers"]["model"]["state"]
    return [moments["exp_avg"] for moments in state.values()]


def test_two_processes_give_the_gradients_of_one(store_path, cli):
    changes = {"steps": 1, "batch_size": 123, "train.micro_batch": 20, "model.dropout": 0}
    changes |= {"method": "cnt", "cnt.init": "xavier", "optim.grad_clip": 1e9}
    changes["optim.name"] = "adamw"  # whose first moment is the gradient
    arguments = *as_flags(TINY | changes), "--data", store_path, "--out"
    finish(torchrun("train_atari.py", *arguments, "two"))
    cli("train-atari", *arguments, "one")
    assert_close(gradients("two"), gradients("one"), atol=1e-7, rtol=1e-4)
    one, two = (json.loads(Path(out, "metrics.jsonl").read_text()) for out in ("one", "two"))
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-5)


def workers(process):
    listed = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True)
    return sorted(map(int, listed.stdout.split()))


@pytest.mark.long
def test_a_run_of_two_processes_is_stopped_and_killed_then_resumes_and_plays():
    longer = {"steps": 40, "train.log_every": 2, "eval_episodes": 1, "eval.max_steps": 9}
    arguments = *as_flags(TINY | longer), "--game=Breakout", "--cnt", "--transitions=1"
    arguments += "--checkpoint-every=7", "--out"
    outputs = []
    for number, after_lines in ((signal.SIGTERM, 3), (signal.SIGKILL, 10)):
        process = torchrun("train_atari.py", *arguments, "broken")
        wait_until(lambda wanted=after_lines: lines("broken") >= wanted, process)
        os.kill(workers(process)[-1], number)
        outputs.append(process.communicate()[0])
        assert process.returncode != 0
    assert outputs[0].count("Recording") == outputs[0].count("The same command resumes") == 1
    out = finish(torchrun("train_atari.py", *arguments, "broken"))
    assert out.count("Resuming from update") == out.count("raw scores") == 1
    finish(torchrun("train_atari.py", *arguments, "unbroken"))
    assert_same_run("broken", "unbroken")


@pytest.mark.parametrize("task", ["folder", "cifar10"])
def test_two_processes_give_a_vision_model_the_draws_of_one(task, cli):
    chosen = {"steps": 1, "batch_size": 9, "data.size": 16, "task": task, "method": "cnt"}
    chosen |= {"model.norm": "group", "data.mixup": 5, "cnt.init": "xavier", "optim.name": "adam"}
    data = (
        writers.image_folders(Path("d")) if task == "folder" else writers.cifar_binary(Path(), 10)
    )
    arguments = *as_flags(writers.TINY | chosen), "--data", data, "--out"
    finish(torchrun("train_vision.py", *arguments, "two"))
    cli("train-vision", *arguments, "one")
    assert json.loads(Path("two/config.json").read_text())["hardware"]["processes"] == 2
    assert_close(gradients("two"), gradients("one"), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("command", [train_atari, train_vision])
def test_torchrun_takes_none_of_our_flags_for_its_own(command):
    parser = flags.Parser()
    command.add_arguments(parser)
    ours = [word for flag in parser._option_string_actions for word in (flag, "1")]
    assert parse_args(["script.py", *ours]).training_script_args == ours


def test_shares_cover_the_batch_and_streams_differ():
    worlds = [World(rank, 3) for rank in range(3)]
    assert [place for w in worlds for place in range(10)[w.share(10)]] == list(range(10))
    assert len({w.key for w in worlds}) == 3


def test_two_processes_train_an_own_algorithm_with_two_optimisers(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    chosen = {"steps": 3, "batch_size": 9, "algorithm.greed": 0, "transitions": 50}
    named = "--env=CartPole-v1", "--policy=examples.one_step:OneStep"
    arguments = *as_flags(TINY | chosen), *named, "--out"
    finish(torchrun("train_gym.py", *arguments, "two"))
    cli("train-gym", *arguments, "one")
    assert_close(*(load_file(f"{out}/model.safetensors") for out in ("one", "two")))
