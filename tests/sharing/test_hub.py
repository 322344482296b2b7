"""Exporting for the Hub, and pushing to and pulling from the server in server.py."""

import base64
import json
import re
import shlex
import shutil
import socket
from pathlib import Path

import av
import gymnasium
import pytest
from huggingface_hub import ModelCard, constants

import dt_cnt
from dt_cnt.hub import source_name
from dt_cnt.sharing.private import _is_path
from dt_cnt.studies.report.records import read_runs
from tests.gym import SHORT, flat, play, save
from tests.helpers import ROOT, assert_same_run

RELEASED = ROOT / "tests/released"
EXPORT = "export-policy", "--to=hub", "--out=shared"


def push(cli, run, *flags):
    shutil.rmtree("shared", ignore_errors=True)
    code, out, error = cli(*EXPORT, run, "--push=me/agent", *flags)
    assert code == 0, error
    return out


def test_nothing_is_uploaded_unless_asked(hub, cli, trained):
    assert cli(*EXPORT, trained, "--seeds=0")[0] == 0
    files = {path.name for path in Path("shared").iterdir()}
    assert files == {"README.md", "model.safetensors", "results.jsonl"}
    assert hub.received == []


def test_the_card_has_the_scores_the_data_a_film_and_a_command_that_works(hub, cli, store_path):
    chosen = {
        "data": store_path,
        "cnt": True,
        "seed": 3,
        "eval_episodes": 2,
        "eval_targets": 5,
    }
    result = dt_cnt.train_atari(SHORT | chosen | {"out": "run", "optim.grad_clip": None})
    assert "it is private" in push(cli, "run")
    assert hub.private == {"me/agent"}
    assert hub.repos["me/agent"] == {x.name: x.read_bytes() for x in Path("shared").iterdir()}

    card, first = ModelCard.load("shared/README.md"), result["targets"][0]
    assert card.data.eval_results[0].metric_value == f"{first['mean']:.2f} +/- {first['std']:.2f}"
    assert f"| 5 | 2 | {first['mean']:.2f} |" in card.text
    assert "6 episodes and 124 steps" in card.text
    with av.open("shared/replay.mp4") as film:
        assert film.streams.video[0].frames == first["steps"][0] + 1
    command = shlex.split(re.search(r"dt-cnt (train-atari .*)", card.text)[1])
    assert cli(*(store_path if word == "DATA" else word for word in command), "--out=again")[0] == 0
    assert_same_run("run", "again")

    played = dt_cnt.evaluate("hf://me/agent", seeds=2, max_steps=7, target_return=5)
    assert played["targets"] == result["targets"]
    assert not list(Path("hub-cache").rglob("evals"))
    [record] = read_runs([Path("hf://me/agent")]).records
    assert (record.run, record.score) == ("hf://me/agent:1", first["mean"])
    push(cli, "run", "--seeds=0")
    assert "replay.mp4" not in hub.repos["me/agent"]


def test_no_path_or_name_of_the_user_is_sent(hub, cli, own_code, tmp_path):
    own_code(
        secret_module="import gymnasium.envs.classic_control as classic\n"
        "def make(layout, render_mode=None):\n    return classic.PendulumEnv()"
    )
    gymnasium.register("Swing-v0", "secret_module:make", max_episode_steps=5)
    Path("secret").mkdir()
    for name in ("secret/secret-1.npz", "secret/secret-2.npz"):
        episodes = list(play(gymnasium.make("Swing-v0", layout=None), 4))
        save(name, flat(episodes[:2] if "1" in name else episodes[2:]))
    chosen = SHORT | {"data": sorted(Path("secret").iterdir()), "env": "Swing-v0", "name": "secret"}
    chosen |= {"env_args.layout": str(tmp_path / "secret.xml"), "train.tensorboard": False}
    dt_cnt.train_gym(chosen | {"out": "secret/first"})
    dt_cnt.train_gym(chosen | {"out": "secret/second", "init_from": "secret/first"})
    out = push(cli, "secret/second", "--public")
    del gymnasium.registry["Swing-v0"]
    assert "no film" in out
    assert not hub.private
    assert b"--data DATA DATA2" in hub.repos["me/agent"]["README.md"]
    sent = b"".join([*hub.received, *hub.repos["me/agent"].values()])
    assert base64.b64encode(Path("shared/README.md").read_bytes()) in sent
    for private in ("secret", tmp_path.parent.name, str(ROOT), str(Path.home()), "hardware"):
        assert private.encode() not in sent
    assert f'"{socket.gethostname()}"'.encode() not in sent


def test_what_counts_as_a_path():
    Path("level.txt").touch()
    paths = ["/a", "~/a", "../a", "maps/one.xml", r"C:\a", "level.txt", "db://me@host", "f=/a/b"]
    others = ["ALE/Pong-v5", "km/h", "a / b", "ant.xml", "pkg.mod:Net", "hf://me/agent-1.0", "0.1"]
    assert [text for text in paths + others if _is_path(text)] == paths


def test_starting_from_the_hub_and_a_changed_model(hub, cli, refused, trained, store_path):
    push(cli, trained, "--seeds=0")
    tune = {"data": store_path, "cnt": True, "steps": 1, "batch_size": 2, "eval_episodes": 0}
    dt_cnt.train_atari(tune | {"init_from": "hf://me/agent", "out": "remote"})
    dt_cnt.train_atari(tune | {"init_from": trained, "out": "local"})
    assert_same_run("remote", "local")
    first = hub.revision("me/agent")
    dt_cnt.train_atari(tune | {"init_from": f"hf://me/agent@{first}", "out": "remote"})
    push(cli, "remote", "--seeds=0")
    assert "--init-from hf://me/agent " in Path("shared/README.md").read_text()
    with pytest.raises(dt_cnt.UserError, match="started from other weights"):
        dt_cnt.train_atari(tune | {"init_from": "hf://me/agent", "out": "remote"})


def test_a_run_without_an_environment_shows_its_estimate(hub, cli):
    push(cli, RELEASED / "v9/estimated")
    text = Path("shared/README.md").read_text()
    assert "| 5.706 | 5.206 | 6.206 | 6.32 |" in text
    assert "eval-rollout" not in text
    assert source_name(Path("hf://me/agent@v1")) == "hf://me/agent@v1"
    push(cli, RELEASED / "v5/gym/models/000000002.safetensors", "--seeds=0")
    assert hub.repos["me/agent"].keys() == {"README.md", "model.safetensors"}


def test_a_classifier_is_read_from_the_hub_and_then_from_the_cache(hub, monkeypatch):
    local = RELEASED / "v3/vision/model.safetensors"
    hub.repos["me/images"] = {local.name: local.read_bytes()}
    classes = dt_cnt.load_classifier(local).classes
    assert dt_cnt.load_classifier("hf://me/images").classes == classes
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert dt_cnt.load_classifier("hf://me/images").classes == classes
    with pytest.raises(dt_cnt.UserError, match="cannot be reached"):
        dt_cnt.load_policy("hf://me/other")


def test_mistakes(hub, refused, trained, monkeypatch):
    hub.repos["me/empty"], export = {}, (*EXPORT, trained, "--seeds=0")
    assert "no model me/typo" in refused("estimate", "hf://me/typo")
    assert "USER/NAME, not 'agent'" in refused("eval-rollout", "hf://agent")
    assert "no branch, tag or commit v2" in refused("export-policy", "hf://me/empty@v2")
    assert "leave --update out" in refused("eval-rollout", "hf://me/empty", "--update=3")
    assert "nothing to report" in refused("report", "hf://me/empty")
    assert "--to hub" in refused("train-gym", "--env=CartPole-v1", "--out=hf://me/agent")
    assert "--push is for --to hub" in refused("export-policy", trained, "--push=me/agent")
    assert "--temperature is for --to onnx" in refused(*export, "--temperature=0")
    assert "needs --out" in refused("export-policy", trained, "--to=hub")
    assert "USER/NAME, not 'agent'" in refused(*export, "--push=agent")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refused(*export, "--push=me/agent")
    assert not Path("shared").exists()
    assert json.dumps(hub.repos) == '{"me/empty": {}}'
