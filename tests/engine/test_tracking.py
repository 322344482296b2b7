"""With the real wandb, offline."""

import json
import re
import struct
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import dt_cnt
from dt_cnt.engine.loop import Loop
from tests.helpers import TINY, as_flags, assert_same_run

PLAYING = TINY | {"eval_episodes": 2, "eval.max_steps": 20, "train.log_every": 2}


@pytest.fixture(autouse=True)
def _own_wandb(monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    yield
    wandb.teardown()


def logged(folder):
    """Return the run and the history of each of wandb's files, which are LevelDB logs."""
    wandb.teardown()
    for path in sorted(
        Path(folder).glob("wandb/offline-*/*.wandb"), key=lambda p: p.stat().st_mtime_ns
    ):
        data, place, whole, records = path.read_bytes(), 7, b"", []
        while place + 7 <= len(data):
            length, kind = struct.unpack_from("<HB", data, place + 4)
            whole, place = whole + data[place + 7 : place + 7 + length], place + 7 + length
            if kind in (1, 4):  # a whole record, or its last piece
                records, whole = [*records, Record.FromString(whole)], b""
            place += -place % 32768 if -place % 32768 < 7 else 0
        history = [
            {
                item.key or ".".join(item.nested_key): json.loads(item.value_json)
                for item in r.history.item
            }
            for r in records
            if r.HasField("history")
        ]
        yield next(r.run for r in records if r.HasField("run")), history


def test_a_resumed_run_goes_on_as_the_same_wandb_run(store_path, monkeypatch):
    config, update = PLAYING | {"data": store_path, "out": "run", "wandb": True}, Loop.update

    def stopping(loop):
        if loop.state.update == 3:
            raise KeyboardInterrupt
        update(loop)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "update", stopping)
        with pytest.raises(KeyboardInterrupt):
            dt_cnt.train_atari(config)
    dt_cnt.train_atari(config)
    (first, early), (second, late) = logged("run")
    assert first.run_id == second.run_id
    assert json.loads({i.key: i.value_json for i in first.config.update}["model"])["width"] == 16
    ours = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    curve = [(line["update"], line["loss"]) for line in early + late if "loss" in line]
    assert curve == [(line["update"], line["loss"]) for line in ours]
    [table] = Path("run/wandb").glob("offline-*/files/media/table/*.json")
    assert [row[1] for row in json.loads(table.read_text())["data"]] == [0, 1]
    assert len(list(Path("run/wandb").glob("offline-*/files/media/videos/*.mp4"))) == 1


def test_a_study_is_a_group(cli):
    Path("mine.toml").write_text(
        'command = "train-vision"\n[settings]\nsteps = 2\n'
        "data = { train_images = 8, test_images = 4 }"
    )
    assert cli("sweep", "mine.toml", "--wandb")[0] == 0
    [(run, history)] = logged("runs/mine/run")
    assert (run.run_group, run.project) == ("mine", "dt-cnt")
    assert "accuracy" in history[-1]


@pytest.mark.parametrize("broken", ["init", "Run.log", "Run.finish", "Video"])
def test_a_failure_in_tracking_never_stops_training(broken, store_path, cli, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(f"wandb.{broken}", fail)
    command = "train-atari", "--data", store_path, *as_flags(PLAYING)
    code, out, _ = cli(*command, "--wandb", "--out=a")
    assert (code, out.count("no route")) == (0, 1)
    assert cli(*command, "--out=b")[0] == 0
    assert_same_run("a", "b")


def test_metric_names_fit_wandbs_documented_pattern(store_path):
    targets = {"eval_targets": [21, -21, 2.5, 1e7], "wandb": True, "out": "run"}
    dt_cnt.train_atari(PLAYING | targets | {"data": store_path})
    [(_, history)] = logged("run")
    names = {name for line in history for name in line if name.startswith("score")}
    assert len(names) == 4
    assert all(re.fullmatch(r"[_a-zA-Z][_a-zA-Z0-9]*", name) for name in names)
