"""Stopping, resuming and failing, on the Atari task."""

import errno
import json
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dt_cnt
from dt_cnt.engine import checkpoints
from dt_cnt.runs import Run
from dt_cnt.training.trainer import RlTrainer
from tests.helpers import TINY, as_flags, assert_same_run, lines, start_script, wait_until

LONGER = TINY | {"method": "cnt", "steps": 100, "train.log_every": 3, "train.validate_every": 30}


def test_kill_9_ctrl_c_and_sigterm_all_resume_to_the_unbroken_run(store_path, cli):
    arguments = *as_flags(LONGER), "--data", store_path, "--checkpoint-every=7", "--out"
    stops = [(signal.SIGKILL, 5, -9), (signal.SIGINT, 12, 130), (signal.SIGTERM, 19, 143)]
    for number, after_lines, code in stops:
        process = start_script("train_atari.py", *arguments, "broken")
        wait_until(lambda wanted=after_lines: lines("broken") >= wanted, process)
        process.send_signal(number)
        out, error = process.communicate()
        assert process.returncode == code
        assert "Traceback" not in error
        assert number == signal.SIGKILL or "The same command resumes" in out
    assert "Resuming from update" in cli("train-atari", *arguments, "broken")[1]
    cli("train-atari", *arguments, "unbroken")
    assert_same_run("broken", "unbroken")


def test_a_death_during_evaluation_loses_nothing(store_path, monkeypatch):
    config = TINY | {"data": store_path, "cnt": True, "eval_every": 3, "train.log_every": 2}
    dt_cnt.train_atari(config | {"out": "unbroken"})
    with monkeypatch.context() as patch:
        patch.setattr(RlTrainer, "evaluate", lambda *call: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dt_cnt.train_atari(config | {"out": "broken"})
    dt_cnt.train_atari(config | {"out": "broken"})
    assert_same_run("broken", "unbroken")


def test_playing_during_training_changes_no_weight_and_the_last_score_is_reported(
    store_path, trained
):
    playing = {"eval_every": 2, "eval_episodes": 1, "eval.max_steps": 9}
    torch.manual_seed(3)
    before = torch.get_rng_state()
    result = dt_cnt.train_atari(TINY | playing | {"data": store_path, "cnt": True, "out": "run"})
    assert torch.equal(torch.get_rng_state(), before)
    weights = [load_file(Path(folder, "model.safetensors")) for folder in ("run", trained)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    evals = [json.loads(path.read_text()) for path in sorted(Path("run/evals").iterdir())]
    assert [report["update"] for report in evals] == [2, 4, 6]
    assert evals[-1].items() <= result.items()


def test_a_full_disk_leaves_the_previous_checkpoint(store_path, cli, monkeypatch):
    write, written = Path.write_bytes, []

    def fill_up(path, data):
        written.append(path.name)
        if sum("checkpoint" in name for name in written) < 2:
            return write(path, data)
        write(path, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    options = "--data", store_path, "--checkpoint-every=2", "--out=run"
    code, _, error = cli("train-atari", *as_flags(TINY), *options)
    assert (code, error) == (1, "dt-cnt: No space left on device.\n")
    assert checkpoints.load_checkpoint(Path("run/checkpoint.pt"))["state"]["update"] == 2
    assert not list(Path("run").glob(".*.part"))


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(store_path, cli, monkeypatch):
    losses = RlTrainer.losses

    def poisoned(task, update, phase):
        factor = torch.nan if update == 2 else 1
        return ({"loss": factor * found["loss"]} for found in losses(task, update, phase))

    monkeypatch.setattr(RlTrainer, "losses", poisoned)
    options = "--data", store_path, "--checkpoint-every=2", "--out=run"
    code, _, error = cli("train-atari", *as_flags(TINY), *options)
    assert code == 1
    assert "NaN" in error
    assert "update 2 is kept" in error
    assert all(w.isfinite().all() for w in load_file("run/model.safetensors").values())
    assert not Path("run/result.json").exists()
    assert Run("run").diverged_by() > 2

    monkeypatch.setattr(RlTrainer, "losses", losses)
    assert cli("train-atari", "--out=run")[0] == 0
    assert Run("run").diverged_by() is None


def test_two_processes_cannot_train_in_one_folder(store_path, refused):
    with Run("run").claimed():
        assert "Another process" in refused("train-atari", "--data", store_path, "--out=run")


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_checkpoint_cannot_run_code_and_damage_is_named():
    path = Path("checkpoint.pt")
    torch.save({"format_version": 1, "model": Planted()}, path)
    with pytest.raises(dt_cnt.UserError, match=r"checkpoint\.pt is damaged"):
        checkpoints.load_checkpoint(path)
    assert not Path("ran").exists()
    checkpoints.save_checkpoint(path, {"model": torch.zeros(9999)})
    path.write_bytes(path.read_bytes()[:9000] + b"!" + path.read_bytes()[9001:])
    with pytest.raises(dt_cnt.UserError, match="damaged"):
        checkpoints.load_checkpoint(path)


def test_compiled_and_distributed_models_save_under_plain_names(tmp_path):
    plain = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(plain), backend="eager")
    torch.distributed.destroy_process_group()
    checkpoints.save_model(Path("m.safetensors"), wrapped, {})
    torch.testing.assert_close(
        checkpoints.load_model(Path("m.safetensors"))[0], dict(plain.state_dict())
    )
