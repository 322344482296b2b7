"""The training command: which data and settings it takes, and what it refuses."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dt_cnt
from dt_cnt.training import resolver
from tests.data.writers import write_dopamine
from tests.helpers import TINY, as_flags, make_episodes

TRAIN = "train-atari", *as_flags(TINY | {"steps": 2})


def saved(folder="run"):
    return json.loads(Path(folder, "config.json").read_text())


def test_built_in_data_is_recorded_once_and_the_result_plays(cli):
    options = (
        "--game=breakout",
        "--cnt",
        "--transitions=1",
        "--eval-episodes=2",
        "--set=eval.max_steps=9",
    )
    code, out, _ = cli(*TRAIN, *options)
    assert code == 0
    assert [line.split()[1].strip(",;") for line in out.splitlines()[:3]] == [
        "scripted",
        "quick",
        "cpu",
    ]
    [run] = Path("runs").iterdir()
    result = json.loads((run / "result.json").read_text())
    assert (result["update"], result["seeds"], result["protocol"]) == (2, [0, 1], "data")
    assert torch.load(run / "checkpoint.pt", weights_only=True)["format_version"] == 10
    assert "finished already" in cli(*TRAIN, *options)[1]
    assert "Recording" not in cli(*TRAIN, *options, "--seed=1")[1]
    assert len({saved(folder)["data"]["fingerprint"] for folder in Path("runs").iterdir()}) == 1
    assert len(list(Path("runs").iterdir())) == 2


def test_the_real_shard_trains_with_the_paper_preset_and_plays(real_sample, cli):
    options = "--game=Asterix", "--cnt", "--steps=2", "--batch-size=2", "--eval-episodes=0"
    assert cli("train-atari", *options, "--data", real_sample, "--out=run")[0] == 0
    assert (saved()["settings"]["preset"], saved()["data"]["steps"]) == ("paper", 1164)
    report = json.loads(cli("eval-rollout", "run", "--seeds=1", "--max-steps=40", "--json")[1])
    assert (report["protocol"], report["targets"][0]["target_return"]) == ("published", 40)


def test_a_dqn_replay_store_under_data_is_the_default_but_a_cached_import_is_not(cli):
    write_dopamine(Path("copy"), make_episodes([9, 9]), game="Boxing")
    assert cli(*TRAIN, "--data=copy", "--out=first")[0] == 0
    assert "Importing" not in cli(*TRAIN, "--data=copy", "--out=second")[1]
    assert "Boxing-collected.h5" in cli(*TRAIN, "--game=Boxing", "--dry-run")[1]
    cli("prepare-data", "import", "copy")
    assert cli(*TRAIN, "--game=Boxing", "--out=run")[0] == 0
    assert saved()["settings"]["preset"] == "paper"


def test_a_changed_source_is_imported_again(cli):
    for out, lengths in (("a", [9, 9]), ("b", [9, 9, 5])):
        write_dopamine(Path("copy"), make_episodes(lengths))
        cli(*TRAIN, "--data=copy", "--out", out)
    assert [saved(out)["data"]["steps"] for out in "ab"] == [18, 23]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--game=Brekout"], "Did you mean Breakout?"),
        (["--set=optim.lrr=1"], "Did you mean optim.lr?"),
        (["--set=lr=1"], "Did you mean optim.lr?"),
        (["--set=optim.lr"], "section.key=value"),
        (["--set=optim.lr=nan"], "optim.lr"),
        (["--set=model.heads=7"], "must divide"),
        (["--set", "model.layers=96", "model.width=4096"], "parameters"),
        (["--steps=0"], "--steps"),
        (["--batch-size=999999"], "--batch-size"),
        (["--top-fraction=0"], "--top-fraction"),
        (["--seed=-1"], "--seed"),
        (["--stpes=3"], "Did you mean --steps?"),
        (["--cnt", "--method=baseline"], "set twice"),
        (["--device=tpu"], "--device"),
        (["--device=cuda:99"], "CUDA devices"),
        (["--data=nowhere"], "nowhere does not exist"),
        (["--config=nowhere.toml"], "nowhere.toml"),
        (["--config=broken.toml"], "broken.toml is not valid TOML"),
        (["--out=broken.toml"], "is a file"),
    ],
)
def test_mistakes_are_refused_before_any_work(arguments, cause, refused):
    Path("broken.toml").write_text("lr = = 3")
    assert cause in refused("train-atari", "--game=Breakout", *arguments)
    assert [path.name for path in Path().iterdir()] == ["broken.toml"]


def test_eval_rollout_without_a_run(refused):
    assert "no atari or gym run" in refused("eval-rollout")
    assert "nowhere does not exist" in refused("eval-rollout", "nowhere")


def test_resuming_takes_the_saved_settings_and_refuses_contradictions(
    trained, store_path, cli, refused, monkeypatch
):
    shutil.copytree(trained, "run")
    Path("run/result.json").unlink()
    assert "train.steps (--steps) = 6, not 7" in refused("train-atari", "--out=run", "--steps=7")
    assert "cnt.method" in refused("train-atari", "--out=run", "--method=baseline")
    dt_cnt.write_store("other.h5", make_episodes([9]), game="Breakout")
    assert "other data" in refused("train-atari", "--out=run", "--data=other.h5")
    Path("retuned.toml").write_text('model.returns = "raw"')
    monkeypatch.setattr(resolver, "preset_file", lambda *_: Path("retuned.toml"))
    moved = shutil.copy(store_path, "moved.h5")
    assert (
        cli("train-atari", "--out=run", "--data", moved, "--checkpoint-every=2", "--device=cpu")[0]
        == 0
    )
    assert Path("run/result.json").read_text() == (trained / "result.json").read_text()


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, returns_to_go, states, actions, first_step):
        return self.layer(states.float().mean((-1, -2)) / 255)


def test_ones_own_model_trains_and_plays(store_path, refused):
    model, config = (
        Mine(),
        TINY | {"data": store_path, "eval_episodes": 1, "eval": {"max_steps": 9}},
    )
    before = model.layer.weight.clone()
    result = dt_cnt.train_atari(config, model)
    assert result["targets"][0]["steps"] == [9]
    assert not torch.equal(model.layer.weight, before)
    assert torch.equal(
        dt_cnt.load_policy(result["run"], model=Mine()).model.layer.weight, model.layer.weight
    )
    assert "model=" in refused("eval-rollout")
    with pytest.raises(dt_cnt.UserError, match="first_step, hint"):
        dt_cnt.train_atari(config | {"cnt": True}, Mine())


def test_training_on_a_store_needs_no_emulator(store_path):
    script = (
        "import sys; sys.modules.update(ale_py=None, gymnasium=None, wandb=None, matplotlib=None)\n"
        "from dt_cnt.cli.main import main; sys.exit(main())"
    )
    arguments = *TRAIN, "--data", store_path, "--out=run", "--eval-episodes=3", "--policy=bc"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "saved but not evaluated" in done.stdout
    assert Path("run/model.safetensors").exists()


def test_frames_by_pixel_are_scaled_by_the_training_data(store_path):
    chosen = {"model.frames": "by-pixel", "data.holdout": 0, "steps": 1}
    dt_cnt.train_atari(TINY | chosen | {"data": store_path, "out": "run"})
    seen = torch.cat([torch.tensor(e.frames) for e in dt_cnt.open_store(store_path)]).float()
    encoder = dt_cnt.load_policy("run").model.encoder
    torch.testing.assert_close(encoder.mean_frame, seen.mean(0))
    torch.testing.assert_close(encoder.spread_frame, seen.std(0, correction=0) + 10)
