"""Damage, full disks, full memory and impatient users."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dt_cnt
from dt_cnt import signals
from dt_cnt.engine import checkpoints
from dt_cnt.runtime import limits
from dt_cnt.studies import sweep
from tests.helpers import TINY, as_flags, wait_until

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def zero_some(path):
    data = path.read_bytes()
    path.write_bytes(data[:-9000] + bytes(4096) + data[-9000 + 4096 :])


def edit_card(path):
    path.write_bytes(path.read_bytes().replace(b'temperature\\": 1.0', b'temperature\\": 9.0'))


@pytest.mark.parametrize("damage", [zero_some, edit_card, Path.unlink])
def test_a_damaged_or_lost_model_is_refused_and_written_again(damage, trained, cli, refused):
    shutil.copytree(trained, "run")
    damage(Path("run/model.safetensors"))
    assert ("holds no model" if damage is Path.unlink else "damaged") in refused(
        "eval-rollout", "run"
    )
    assert cli("train-atari", "--out=run")[0] == 0
    assert checkpoints.load_model(Path("run/model.safetensors"))[1]["update"] == 6
    for name in ("metrics.jsonl", "result.json"):
        assert Path("run", name).read_bytes() == (trained / name).read_bytes()


def test_a_run_that_stopped_at_its_last_update_ends_with_a_model(trained):
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("model.*", "result.*"))
    assert dt_cnt.load_policy(dt_cnt.train_atari({"out": "run"})["run"]).game == "Breakout"


def limited(kind, size, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "dt_cnt", *arguments],
        preexec_fn=lambda: resource.setrlimit(kind, (size, size)),
        capture_output=True,
        text=True,
    )


@linux
@pytest.mark.parametrize("size", [1000, 20_000])
def test_a_full_disk_while_a_store_is_written(size):
    command = "prepare-data", "builtin", "--game=Breakout", "--transitions=1", "--out=x.h5"
    done = limited(resource.RLIMIT_FSIZE, size, *command)
    assert (done.returncode, done.stderr) == (1, "dt-cnt: x.h5: File too large.\n")
    assert not list(Path().iterdir())


@linux
def test_a_batch_too_large_for_the_memory_is_named():
    sizes = "--set", "data.train_images=8", "data.test_images=4", "model.stem=plain"
    command = "train-vision", "--batch-size=20000", "--channels=64", "--device=cpu", *sizes
    done = limited(resource.RLIMIT_AS, 8 << 30, *command)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "batch size of 20,000" in line


# The third update takes a minute.
STUCK = """
import pathlib, sys, time
from dt_cnt.cli.main import main
from dt_cnt.engine.loop import Loop
update = Loop.update
def slow(loop):
    if loop.state.update == 2:
        pathlib.Path("stuck").touch()
        time.sleep(60)
    update(loop)
Loop.update = slow
sys.exit(main())
"""


def test_a_signal_in_a_long_update_is_answered_and_a_second_stops_it(store_path):
    arguments = *as_flags(TINY), "--data", store_path, "--checkpoint-every=2", "--out=run"
    command = [sys.executable, "-c", STUCK, "train-atari", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=Path()) as process:
        try:
            wait_until(Path("stuck").exists, process)
            process.send_signal(signal.SIGTERM)
            assert "another signal" in process.stderr.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1.5 * signals.ECHO_SECONDS)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert checkpoints.load_checkpoint(Path("run/checkpoint.pt"))["state"]["update"] == 2


@pytest.mark.parametrize(
    ("membership", "files", "variables"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8 << 20}, {}),
        ("0::/not/mounted", {"memory.max": 8 << 20}, {}),
        ("3:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 8 << 20}, {}),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "8"}),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "2", "SLURM_CPUS_ON_NODE": "4"}),
    ],
)
def test_a_run_sizes_itself_by_its_share_of_its_limit(
    membership, files, variables, store_path, monkeypatch, capsys
):
    for name, content in {"self": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "MEMBERSHIP", Path("self"))
    monkeypatch.setattr(limits, "CGROUPS", Path())
    monkeypatch.setattr(os, "environ", variables | sweep.shares(8)[0])
    assert limits.memory() == 1 << 20
    dt_cnt.Windows(dt_cnt.open_store(store_path))  # of 0.87 MB
    assert "read from disk" in capsys.readouterr().out
