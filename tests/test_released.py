"""Files that released versions wrote still open, and go on working. Never rewrite them."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
import torch

import dt_cnt
from dt_cnt.agent import read_model
from dt_cnt.studies.report.pooling import pool
from dt_cnt.studies.report.records import read_runs
from dt_cnt.upgrade import FORMAT_VERSION
from examples.play_onnx import TYPES
from tests.helpers import ROOT, assert_same_episodes, make_episodes


@pytest.fixture(autouse=True, params=["v1", "v2", "v3", "v5"])
def expected(request, tmp_path):
    """A version holds only the kinds of file that it changed, so it is laid over the first."""
    for version in ("v1", request.param):
        shutil.copytree(ROOT / "tests/released" / version, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("expected", ["v1"], indirect=True)
def test_a_store_and_its_export(cli):
    store = dt_cnt.open_store("store.h5")
    assert_same_episodes(store, make_episodes([9, 4, 7]))
    assert cli("prepare-data", "import", "export", "--out=back.h5")[0] == 0
    back = dt_cnt.open_store("back.h5")
    assert (back.fingerprint, back.source) == (store.fingerprint, "other")


def test_models_give_the_same_outputs(expected):
    store = dt_cnt.open_store("store.h5")
    window, hint = dt_cnt.Windows(store, 5).gather([0]), (torch.ones(1, 5), torch.ones(1, 5, 4))
    logits = dt_cnt.load_policy("atari").model(*window[:4], hint)[0, -1]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)
    found = dt_cnt.load_classifier("vision").classify(store[0].frames[0], question="left red")
    assert found.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)


@pytest.mark.parametrize("task", ["atari", "vision"])
def test_an_unfinished_run_resumes(task, cli):
    assert "Resuming from update 4 of 6" in cli(f"train-{task}", "--out", task)[1]
    assert json.loads(Path(task, "result.json").read_text())["update"] == 6


@pytest.mark.parametrize("expected", ["v2"], indirect=True)
def test_a_results_file(expected):
    records = read_runs([Path("results.jsonl")]).records
    assert [record.score / 100 for record in records] == pytest.approx(expected["accuracies"])


@pytest.mark.parametrize("expected", ["v4"], indirect=True)
def test_the_line_of_a_diverged_run():
    found = read_runs([Path("results.jsonl")])
    assert [record.settings["optim.lr"] for record in found.diverged] == [1e30]
    assert found.left_out == [("results.jsonl:1", "seed 0 diverged by update 2")]


@pytest.mark.parametrize("expected", ["v1"], indirect=True)
def test_a_collector_goes_on(cli):
    options = "--game=Breakout", "--steps=600", "--out=collected.h5"
    code, out, _ = cli("prepare-data", "collect", *options)
    assert (code, "Resuming from update" in out) == (0, True)

    # The store that an earlier release made beside the log named only the settings of its time.
    old = json.loads(Path("collected-replay/config.json").read_text())["settings"]
    with h5py.File("collected.h5", "r+") as file:
        file.attrs["origin"] = json.dumps(json.loads(file.attrs["origin"]) | {"settings": old})
    assert cli("prepare-data", "collect", *options, "--steps=700")[0] == 0
    assert dt_cnt.open_store("collected.h5").provenance.origin["steps"] == 700


@pytest.mark.parametrize("expected", ["v3"], indirect=True)
def test_the_files_of_vectors_and_of_cql(expected, cli):
    store = dt_cnt.open_store("vectors.h5")
    assert store.returns.tolist() == [-9, -4, -7]
    assert store[1].observations.tolist() == (np.arange(12).reshape(4, 3) / 10).tolist()
    policy = dt_cnt.load_policy("gym", sample_steps=3)
    policy.reset(-5, seed=0)
    actions = [policy.act(np.full(3, step / 5), -1.0).item() for step in range(3)]
    assert actions == pytest.approx(expected["actions"], abs=1e-4)
    states = dt_cnt.Windows(dt_cnt.open_store("store.h5"), 5).gather([0]).states
    values = dt_cnt.load_policy("cql").model(states)[0, -1]
    assert values.tolist() == pytest.approx(expected["values"], abs=1e-5)
    records = read_runs([Path("results.jsonl")]).records
    assert [record.score for record in records] == expected["scores"]
    for command, folder in ("train-gym", "gym"), ("train-atari", "cql"):
        assert "Resuming from update 4 of 6" in cli(command, "--out", folder)[1]


@pytest.mark.parametrize("expected", ["v1"], indirect=True)
def test_every_format_version_has_its_files_here():
    kept = {path.name for path in (ROOT / "tests/released").glob("v*")}
    assert kept >= {f"v{version}" for version in range(1, FORMAT_VERSION + 1)}


V5 = pytest.mark.parametrize("expected", ["v5"], indirect=True)


@pytest.fixture
def more(monkeypatch):
    """What the files of version 5 gave. `own.py` is their user's code."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "own", raising=False)
    return json.loads(Path("more.json").read_text())


def own_net():
    torch.manual_seed(0)
    return importlib.import_module("own").Net()


def three_actions(run, **options):
    policy = dt_cnt.load_policy(run, **options)
    policy.reset(-3, seed=0)
    seen = [np.full(3, i / 5) for i in range(3)]
    if run == "dict":
        seen = [{"far": np.full(2, 1e6 + i), "mode": 1 + i} for i in range(3)]
    return [policy.act(one, -1.0).item() for one in seen]


@V5
def test_every_kind_of_policy_acts_as_it_did(more):
    found = {run: three_actions(run) for run in ("gym", "dict", "finished")}
    found["kept"], found["folded"] = (
        three_actions("gym", update=2),
        three_actions("gym", folded=True),
    )
    found["own"] = three_actions("own", model="own:Net")
    found["object"] = three_actions("object", model=own_net())
    assert found == {run: pytest.approx(x, abs=1e-4) for run, x in more["actions"].items()}


@V5
@pytest.mark.parametrize("run", ["gym", "dict", "own", "object", "cql"])
def test_a_stopped_run_ends_as_that_release_ended_it(run, more):
    Path(run, "model.safetensors").unlink()
    train = dt_cnt.train_atari if run == "cql" else dt_cnt.train_gym
    config = {"out": run} | ({"model": "own:Net"} if run == "own" else {})
    result = train(config, own_net() if run == "object" else None)
    assert result["loss"] == pytest.approx(more["last losses"][run], rel=1e-4)


@V5
def test_a_study_and_the_folders_of_finished_and_diverged_runs(more, cli):
    assert "0 of them to do" in cli("sweep", "study.toml", "--results=results.jsonl")[1]
    found = read_runs([Path("results.jsonl"), Path("finished"), Path("diverged")])
    assert [record.score for record in found.records[2:]] == more["scores"]
    assert len(found.diverged) == 1
    assert "finished already" in cli("train-gym", "--out=finished")[1]


@V5
def test_stores_and_exports_of_other_tasks(more, cli):
    assert [len(dt_cnt.open_store(f"{name}.h5")) for name in ("dict", "wrapped")] == [3, 2]
    assert cli("prepare-data", "import", "bounded-v0", "--env=Pendulum-v1", "--out=back.h5")[0] == 0
    assert_same_episodes(dt_cnt.open_store("back.h5"), dt_cnt.open_store("bounded.h5"))
    session = onnxruntime.InferenceSession("policy.onnx")
    given = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    given["target"][...], given["reward"][...] = -3, -1
    assert session.run(None, given)[0].item() == pytest.approx(more["actions"]["folded"][0], 1e-4)


@V5
def test_a_pickled_model_of_add_cnt(more):
    model = torch.load("add_cnt.pt", weights_only=False)
    found = model(torch.ones(1, 2), hint=(0.5, torch.ones(3)))[0]
    assert found.tolist() == pytest.approx(more["add_cnt"], abs=1e-5)


V6 = pytest.mark.parametrize("expected", ["v6"], indirect=True)


def actions_of_v6(run):
    policy = dt_cnt.load_policy(run)
    policy.reset(seed=0)
    seen = [np.full(3, i / 5) + 1.7e9 * (run == "demos") for i in range(3)]
    if run == "words":
        return [policy.act({"state_x": i, "state_mode": "eco"}) for i in range(3)]
    return [policy.act(one).item() for one in seen]


@V6
@pytest.mark.parametrize("run", ["demos", "words", "iql", "td3bc", "critic"])
def test_planners_and_critics_act_and_end_as_they_did(run, more):
    assert actions_of_v6(run) == pytest.approx(more["actions"][run], abs=1e-4)
    loss = dt_cnt.train_gym({"out": run})["loss"]
    assert loss == pytest.approx(more["last losses"][run], rel=1e-3)


@V6
def test_stores_with_finals_wrappers_and_no_rewards_and_a_study(more, cli):
    swings, demos = dt_cnt.open_store("swings.h5"), dt_cnt.open_store("demos.h5")
    assert demos.rewards is None
    np.testing.assert_allclose(demos[1].final - 1.7e9, swings[1].final, atol=1e-6)
    assert dt_cnt.make_env("iql").action_space.high == 1
    assert "0 of them to do" in cli("sweep", "study.toml", "--results=results.jsonl")[1]
    assert [record.score for record in read_runs([Path("results.jsonl")]).records] == [
        more["score"]
    ]


V7 = pytest.mark.parametrize("expected", ["v7"], indirect=True)
V7_AND_8 = pytest.mark.parametrize("expected", ["v7", "v8"], indirect=True)


@V7_AND_8
def test_a_critic_with_pessimism_acts_and_ends_as_it_did(more):
    assert actions_of_v6("critic") == pytest.approx(more["actions"], abs=1e-4)
    assert dt_cnt.train_gym({"out": "critic"})["loss"] == pytest.approx(more["last loss"], rel=1e-3)


@V7_AND_8
@pytest.mark.parametrize("place", ["estimated", "results.jsonl"])
def test_an_estimate(place, more):
    [record] = read_runs([Path(place)]).records
    assert (record.subject, record.score) == ("walks.h5 (estimated)", more["estimate"])


@V7
def test_estimates_of_different_simulators_are_not_compared(cli):
    [old] = Path("estimated/evals").glob("estimate-*.json")
    newer = json.loads(old.read_text()) | {"simulator": 2, "estimate": 1.5}
    old.with_name("estimate-newer.json").write_text(json.dumps(newer))
    again, first = (read_runs([Path(p)]).records[0] for p in ("estimated", "results.jsonl"))
    assert (again.score, len(pool([again, first]))) == (1.5, 2)
    assert "1.5, estimated" in cli("runs", "estimated")[1]


@V6
def test_a_planner_that_was_started_with_half_its_chunk_goes_on_so():
    dt_cnt.train_gym({"out": "demos"})
    card = read_model("demos")[1]
    assert card.eval.execute == card.model.chunk // 2 > 1


@pytest.mark.parametrize("expected", ["v9"], indirect=True)
def test_a_planner_that_carries_out_less(more):
    assert actions_of_v6("planner") == pytest.approx(more["actions"], abs=1e-4)
    result = dt_cnt.train_gym({"out": "planner"})
    assert (result["loss"], result["execute"]) == (pytest.approx(more["last loss"], rel=1e-3), 1)
    assert [record.score for record in read_runs([Path("results.jsonl")]).records] == [
        more["score"]
    ]


V9 = pytest.mark.parametrize("expected", ["v9"], indirect=True)


@pytest.fixture
def later():
    """What the files gave that the last release of version 9 wrote."""
    return json.loads(Path("later.json").read_text())


@V9
def test_a_policy_whose_choices_fill_the_gaps_between_logged_prices(later):
    policy = dt_cnt.load_policy("prices", folded=True)
    policy.reset(5, seed=0)
    policy.act({"obs m.s": 0.5, "obs_mode": "eco"})
    assert policy.probabilities == pytest.approx(later["outputs"]["prices"], abs=1e-5)
    session = onnxruntime.InferenceSession("prices.onnx")
    given = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    given["target"][...], given["observation/obs m.s"][...] = 5, 0.5
    given["observation/obs_mode"][...] = 1
    assert session.run(None, given)[0] == pytest.approx(later["outputs"]["prices"], abs=1e-4)


@V9
def test_the_last_atari_presets_and_the_first_paper_network_give_the_same_outputs(later):
    frame = dt_cnt.open_store("store.h5")[0].frames[0]
    for run in "atari-critic", "atari-mlp":
        policy = dt_cnt.load_policy(run, temperature=1.0)
        policy.reset(seed=0)
        policy.act(frame)
        assert policy.probabilities == pytest.approx(later["outputs"][run], abs=1e-4)
    found = dt_cnt.load_classifier("vision-paper").classify(frame).probabilities
    assert found == pytest.approx(later["outputs"]["vision-paper"], abs=1e-4)


@V9
@pytest.mark.parametrize("run", ["prices", "atari-critic", "atari-mlp", "vision-paper"])
def test_a_run_of_version_9_ends_as_that_release_ended_it(run, later):
    trainers = {"prices": dt_cnt.train_gym, "vision-paper": dt_cnt.train_vision}
    loss = trainers.get(run, dt_cnt.train_atari)({"out": run})["loss"]
    assert loss == pytest.approx(later["last losses"][run], rel=1e-3)


@V9
def test_an_estimate_of_the_third_simulator(later):
    assert [record.score for record in read_runs([Path("estimated")]).records] == [
        later["estimate"]
    ]


V10 = pytest.mark.parametrize("expected", ["v10"], indirect=True)
TRAINERS_OF_V10 = {"objects": dt_cnt.train_atari, "fastnet": dt_cnt.train_vision}


def outputs_of_v10(run):
    frame = dt_cnt.open_store("store.h5")[0].frames[0]
    if run == "fastnet":
        return dt_cnt.load_classifier(run).classify(frame).probabilities
    policy = dt_cnt.load_policy(run, folded=run == "objects", temperature=1.0)
    policy.reset(seed=0)
    seen = {
        "objects": frame,
        "fqi": {"obs_stock": None, "obs_day": "rest"},
        "camera": {key: x[0] for key, x in dt_cnt.open_store("film.h5")[1].observations.items()},
        "imported": np.full(3, 0.5),
    }
    action = policy.act(seen[run])
    return (policy.probabilities if run in ("objects", "fqi") else action).tolist()


@V10
@pytest.mark.parametrize("run", ["objects", "fqi", "camera", "imported", "fastnet"])
def test_a_model_of_version_10_gives_the_same_outputs(run, more):
    assert outputs_of_v10(run) == pytest.approx(more["outputs"][run], abs=1e-4)


@V10
@pytest.mark.parametrize("run", ["objects", "fqi", "camera", "fastnet"])
def test_a_run_of_version_10_ends_as_that_release_ended_it(run, more):
    loss = TRAINERS_OF_V10.get(run, dt_cnt.train_gym)({"out": run})["loss"]
    assert loss == pytest.approx(more["last losses"][run], rel=1e-3)


@V10
def test_an_export_and_a_collector_that_read_objects(more, cli):
    session = onnxruntime.InferenceSession("objects.onnx")
    given = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    given["observation"][...] = dt_cnt.open_store("store.h5")[0].frames[0]
    given["target"][...] = dt_cnt.load_policy("objects").default_target
    assert session.run(None, given)[0] == pytest.approx(more["outputs"]["objects"], abs=1e-4)
    options = "--game=Breakout", "--steps=600", "--out=quick.h5"
    assert "Resuming from update 8" in cli("prepare-data", "collect", *options)[1]
