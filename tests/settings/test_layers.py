"""Defaults, one preset file and the user: which wins, and what --dry-run says of it."""

import shutil
from pathlib import Path

import pytest

import dt_cnt
from dt_cnt import config
from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.envs.gym.settings import GymSettings
from dt_cnt.settings.layers import PRESETS
from dt_cnt.studies.study import read_study
from dt_cnt.training.resolver import apply_preset, preset_file
from tests.helpers import TINY


def dry_run(**given):
    rows = dt_cnt.train_atari({"dry_run": True} | given)["settings"]
    return {key: (row["value"], row["layer"]) for key, row in rows.items()}


def test_a_dry_run_prints_each_settings_layer_and_writes_nothing(cli):
    Path("mine.toml").write_bytes(
        b"\xef\xbb\xbfseed = 4\r\n[optim]\r\nlr = 0.2\r\ngrad_clip = 'none'\r\n"
        b"[quick.optim]\r\nfloor = 0.3\r\n[paper.optim]\r\neps = 5\r\n"
    )
    flags = "--method=cnt-plus", "--config=mine.toml", "--set", "optim.lr=3e-4", "cnt.anneal=0.1"
    code, out, _ = cli("train-atari", "--game=Breakout", *flags, "--dry-run")
    printed = {" ".join(line.split()) for line in out.splitlines()}
    assert code == 0
    assert printed >= {
        "optim.eps 1e-08 default",
        "optim.weight_decay 0.05 preset atari/dt-quick.toml",
        "optim.floor 0.3 user",
        "optim.grad_clip none user",
        "optim.lr 0.0003 user",
        "train.seed 4 user",
        "cnt.gate true user (--method cnt-plus)",
        "cnt.anneal 0.1 user",
        "model.squash false default (unused in this run)",
    }
    assert [path.name for path in Path().iterdir()] == ["mine.toml"]


def test_a_dry_run_knows_inherited_and_saved_settings(trained, store_path):
    inherited = dry_run(data=store_path, init_from=trained, cnt=True)
    assert inherited["model.width"] == (TINY["model.width"], "user (--init-from)")
    shutil.copytree(trained, "run")
    before = Path("run/config.json").read_text()
    saved = dry_run(out="run", name="new")
    assert (saved["train.steps"], saved["name"]) == ((6, "the saved run"), ("new", "user"))
    assert Path("run/config.json").read_text() == before


def test_a_plugins_presets_lie_between_the_file_and_the_user(own_code):
    own_code(
        mine="from examples.one_step import OneStep\nclass Mine(OneStep):\n"
        "    presets = {'all': {'optim.lr': 0.5, 'steps': 3}, 'atari quick': {'optim.lr': 0.25}}"
    )
    settings = dry_run(game="Pong", policy="mine:Mine", steps=7)
    assert settings["model.width"] == (128, "preset atari/plugin-quick.toml")
    assert settings["optim.lr"] == (0.25, "preset (mine:Mine, atari quick)")
    assert settings["train.steps"] == (7, "user")
    assert settings["algorithm.greed"] == (3.0, "default")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (("atari", "bc", "quick", None, "Pong"), "dt-quick"),
        (("atari", "dt", "quick", None, "Alien"), "dt-quick"),
        (("atari", "cql", "quick", None, "Breakout"), "cql-quick"),
        (("atari", "chunked-bc", "quick", "mlp", "Pong"), "chunked-mlp-quick-Pong"),
        (("atari", "chunked-dt", "quick", "my:Net", "Alien"), "chunked-quick"),
        (("gym", "chunked-dt", "paper", "mlp", "module:Hopper-v4"), "dt-paper-Hopper"),
        (("gym", "dt", "quick", None, "dt_cnt/Obstacle-v0"), "dt-quick-dt_cnt-Obstacle-v0"),
        (("gym", "dt", "quick", None, "CartPole-v0"), "dt-quick"),
    ],
)
def test_the_most_specific_preset_file_is_chosen(arguments, name):
    assert preset_file(*arguments).stem == name


@pytest.mark.parametrize("schema", [AtariSettings, GymSettings])
def test_every_preset_file_is_valid_and_can_be_chosen(schema):
    for file in (PRESETS / schema.family).glob("*.toml"):
        [preset] = [name for name in config.PRESET_NAMES if f"-{name}" in file.stem]
        prefix, _, subject = file.stem.partition(f"-{preset}")
        user = {
            "chunked": {"model.policy": "chunked-dt"},
            "chunked-mlp": {"model.name": "mlp"},
            "plugin": {"model.policy": "examples.one_step:OneStep"},
        }.get(prefix, {"model.policy": prefix})
        user["game" if schema.family == "atari" else "env"] = subject[1:] or None
        layers = set(apply_preset(schema, preset, user)[1].values())
        assert f"preset {schema.family}/{file.name}" in layers or not config.read_toml(file)


def test_the_shipped_config_files_do_what_they_say():
    older = dry_run(
        game="Pong", **config.merged([AtariSettings.read("convolutions.toml")], "quick")
    )
    assert (older["model.encoder"][0], older["model.context"][0]) == (None, 8)
    pong = dry_run(**AtariSettings.read(Path("Pong-K50.toml")))
    assert (pong["model.context"][0], pong["train.batch_size"][0]) == (50, 512)


def test_none_unsets_a_number_and_is_a_choice_where_there_is_one(cli):
    out = cli("train-atari", "--game=Pong", "--dry-run", "--set=train.tf32=none")[1]
    assert 'train.tf32 "none" user' in " ".join(out.split())


@pytest.mark.parametrize(
    ("given", "listed", "policy", "applies"),
    [
        ({}, "dt", "dt", True),
        ({}, "bc", "dt", False),
        ({"preset": "demos"}, "bc", "chunked-bc", True),
        ({"preset": "demos"}, "dt", "chunked-bc", False),
        ({"policy": "iql"}, "iql", "iql", True),
    ],
)
def test_a_files_policies_must_name_the_policy_that_trains(given, listed, policy, applies, cli):
    Path("mine.toml").write_text(f'policies = ["{listed}"]\nbatch_size = 7\n')
    given = given | {"env": "Pendulum-v1", "config": "mine.toml"}
    shared = "\n".join(f'{key} = "{value}"' for key, value in given.items())
    Path("s.toml").write_text(f'command = "train-gym"\n[settings]\n{shared}\n[grid]\nseed = [0]')
    flags = [f"--{key}={value}" for key, value in given.items()]
    rows = [line.split()[:2] for line in cli("train-gym", *flags, "--dry-run")[1].splitlines()]
    assert ["model.policy", f'"{policy}"'] in rows
    assert (["train.batch_size", "7"] in rows) == applies
    [point] = read_study(Path("s.toml")).points
    assert ("--set=train.batch_size=7" in point.arguments()) == applies
