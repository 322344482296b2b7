"""A result is only ever reused for the same settings, data and model."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dt_cnt
from dt_cnt.engine.model_fingerprint import describe_model
from dt_cnt.envs.atari import datasets
from tests.data.writers import write_dopamine
from tests.helpers import ROOT, TINY, as_flags, make_episodes
from tests.vision import writers

PLAYED = TINY | {"steps": 1, "eval_episodes": 1, "eval.max_steps": 5}


class Net(nn.Module):
    def __init__(self, window=2, conditional=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.window, self.layer, self.names = window, nn.Linear(4, 4), {"a", "b", "c"}
        self.embedding = dt_cnt.HintEmbedding(4, 2) if conditional else None

    def forward(self, returns_to_go, states, actions, first_step, hint=None):
        return self.layer(states[..., : self.window].float().mean((-1, -2)) / 255)


def edited_net():
    class Net(globals()["Net"]):
        def forward(self, *inputs):
            return -super().forward(*inputs)

    return Net()


def table(name):
    with Path(f"runs/report/report-{name}.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("other", [lambda: Net(4), edited_net, lambda: Net(seed=1)])
def test_another_model_is_another_run_or_is_refused(other, store_path):
    config, first = TINY | {"data": store_path}, Net()
    run = dt_cnt.train_atari(config, first)["run"]
    assert dt_cnt.train_atari(config, other())["run"] != run
    with pytest.raises(dt_cnt.UserError, match=r"another model|other weights"):
        dt_cnt.train_atari(config | {"out": run}, other())
    again = Net()
    assert dt_cnt.train_atari(config, again)["run"] == run
    assert torch.equal(again.layer.weight, first.layer.weight)


def test_a_model_without_a_source_file_is_never_taken_for_an_old_run(store_path):
    notebook = {"Net": Net, "__name__": "notebook"}
    exec("class Cell(Net): pass", notebook)
    config = TINY | {"data": store_path}
    run = dt_cnt.train_atari(config, notebook["Cell"]())["run"]
    assert dt_cnt.train_atari(config, notebook["Cell"]())["run"] != run
    with pytest.raises(dt_cnt.UserError, match="another model"):
        dt_cnt.train_atari(config | {"out": run}, notebook["Cell"]())


def test_a_models_fingerprint_is_the_same_in_another_process():
    code = "from tests.engine.test_identity import *; print(describe_model(Net()))"
    out = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert out.strip() == str(describe_model(Net().eval()))


def test_own_models_are_pooled_and_tested_only_with_their_like(store_path, cli):
    for window, method in ((2, "baseline"), (4, "baseline"), (4, "cnt"), (6, "cnt")):
        chosen = {"data": store_path, "method": method, "seed": window}
        dt_cnt.train_atari(PLAYED | chosen, Net(window, method == "cnt"))
    assert cli("report", "runs")[0] == 0
    assert [row["seeds"] for row in table("atari")] == ["1"] * 4
    [tested] = table("comparisons")
    assert {row["seed"] for row in table("runs") if row["on"] == tested["on"]} == {"4"}


def two_classes(folder, names, shade):
    for place, name in enumerate(names):
        for number in range(10):
            pixels = writers.flat(shade + 100 * place + number)
            writers.put(Path(folder, name, f"{number}.png"), writers.encoded(pixels))
    return writers.TINY | {"task": "folder", "data": folder, "data.size": 16, "steps": 1}


@pytest.mark.parametrize("names", [("cat", "dog"), ("benign", "tumour")])
def test_folders_with_the_same_file_names_are_different_data(names, cli):
    dt_cnt.train_vision(two_classes("a", ("cat", "dog"), 10))
    dt_cnt.train_vision(two_classes("b", names, 50) | {"cnt": True})
    assert cli("report", "runs")[0] == 0
    assert len({row["task"] for row in table("vision")}) == 2
    assert table("comparisons") == []


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("game", ["Pong", "Breakout"])
def test_an_overwritten_store_is_refused(game, finished, cli, refused):
    dt_cnt.write_store("d.h5", make_episodes([9, 9]), game="Breakout")
    command = "train-atari", *as_flags(TINY), "--data=d.h5", "--out=run"
    assert cli(*command)[0] == 0
    if not finished:
        Path("run/result.json").unlink()
    dt_cnt.write_store("d.h5", make_episodes([9, 9], 1), game=game, overwrite=True)
    assert "started on other data" in refused(*command)


def test_a_changed_source_is_refused_though_its_import_is_cached(cli):
    command = "train-atari", *as_flags(TINY), "--data=copy", "--out=run"
    write_dopamine(Path("copy"), make_episodes([9, 9]))
    assert cli(*command)[0] == 0
    write_dopamine(Path("copy"), make_episodes([9, 9, 5]))
    assert "started on other data" in cli(*command)[2]
    shutil.rmtree("copy")
    assert "finished already" in cli(*command)[1]


def test_an_added_class_is_refused_and_data_that_is_gone_is_not_missed():
    config = two_classes("a", ("cat", "dog"), 10)
    result = dt_cnt.train_vision(config)
    two_classes("a", ("emu",), 10)
    with pytest.raises(dt_cnt.UserError, match="started on other data"):
        dt_cnt.train_vision(config)
    shutil.rmtree("a")
    assert dt_cnt.train_vision(config) == result


def test_a_run_that_ends_while_another_reads_its_data_keeps_the_folder(store_path, monkeypatch):
    config, store = TINY | {"data": store_path, "out": "run"}, datasets._open_run_store

    def overtaken(experiment):
        if experiment.settings.train.seed == 1:
            dt_cnt.train_atari(config | {"seed": 0})
        return store(experiment)

    monkeypatch.setattr(datasets, "_open_run_store", overtaken)
    with pytest.raises(dt_cnt.UserError, match=r"started with train\.seed = 0, not 1"):
        dt_cnt.train_atari(config | {"seed": 1})
    assert json.loads(Path("run/config.json").read_text())["settings"]["train"]["seed"] == 0


def test_a_name_labels_a_run_and_starts_no_other(store_path):
    runs = {dt_cnt.train_atari(TINY | {"data": store_path, "name": n})["run"] for n in ("a", 7)}
    assert json.loads(Path(*runs, "config.json").read_text())["settings"]["name"] == "7"


def test_the_same_frames_under_another_protocol_are_other_data():
    config = TINY | {"data": dt_cnt.write_store("d.h5", make_episodes([9]), game="Pong").path}
    dt_cnt.train_atari(config)
    dt_cnt.write_store("d.h5", make_episodes([9]), game="Pong", sticky=0, overwrite=True)
    with pytest.raises(dt_cnt.UserError, match="started on other data"):
        dt_cnt.train_atari(config)
