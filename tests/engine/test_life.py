"""Starting from a run, keeping models, listing runs, TensorBoard, and playing from Python."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import dt_cnt
from tests.helpers import TINY, as_flags, make_episodes
from tests.studies.fakes import table
from tests.vision import writers

STILL = {"steps": 1, "optim.lr": 1e-12}
PLAY = {"seeds": 2, "max_steps": 30}


@pytest.mark.parametrize("model", [None, "examples.recurrent:Recurrent"])
def test_cnt_from_a_baseline_starts_with_its_outputs_even_on_other_data(model, store_path):
    own = {"model": model} if model else {}
    dt_cnt.train_atari(TINY | own | {"data": store_path, "optim.lr": 0.02, "out": "old"})
    longer = dt_cnt.write_store("x.h5", make_episodes([60, 9]), game="Breakout")
    new = {"data": "x.h5", "init_from": "old", "cnt": True, "cnt.init": "xavier", "seed": 3}
    dt_cnt.train_atari(STILL | own | new | {"eval_episodes": 0, "out": "new"})
    batch = dt_cnt.Windows(longer, 5).gather([0, 20, 55])
    old, new = (dt_cnt.load_policy(run, **own).model(*batch[:4]) for run in ("old", "new"))
    assert_close(new, old)


def test_the_same_for_a_network_whose_norms_read_a_question():
    chosen = {"task": "sort-of-clevr", "data.train_images": 4, "data.test_images": 4}
    dt_cnt.train_vision(writers.TINY | chosen | {"model.norm": "group", "out": "old"})
    dt_cnt.train_vision(STILL | chosen | {"init_from": "old", "cnt": True, "out": "new"})
    image = np.random.default_rng(0).integers(256, size=(75, 75, 3), dtype=np.uint8)
    old, new = (
        dt_cnt.load_classifier(r).classify(image, question="left red") for r in ("old", "new")
    )
    assert new.probabilities == pytest.approx(old.probabilities, abs=1e-6)


def test_another_game_gets_a_new_head(trained, capsys):
    dt_cnt.write_store("x.h5", make_episodes([9]), game="Pong")
    chosen = {"data": "x.h5", "init_from": trained, "cnt": True, "eval_episodes": 0, "out": "new"}
    dt_cnt.train_atari(STILL | chosen)
    assert "afresh: action_table, head.weight" in capsys.readouterr().out
    old, new = (load_file(Path(run, "model.safetensors")) for run in (trained, "new"))
    assert_close(new["encoder.conv1.weight"], old["encoder.conv1.weight"])


def test_the_weights_that_a_run_started_from_are_part_of_it(trained, store_path, cli, refused):
    shutil.copytree(trained, "old")
    train = "train-atari", *as_flags(TINY), "--data", store_path
    assert "pass --method cnt" in refused(*train, "--init-from=old")
    assert "model.heads = 2, not 4" in refused(
        *train, "--cnt", "--init-from=old", "--set=model.heads=4"
    )
    assert "no vision run" in refused("train-vision", "--init-from=old")
    assert cli(*train, "--cnt", "--init-from=old", "--out=new")[0] == 0
    assert "other weights" in refused(*train, "--cnt", "--init-from=new", "--out=new")
    assert "other weights" in refused(*train, "--cnt", "--init-from=new", "--out=old")
    for run in ("old", "new"):
        dt_cnt.evaluate(run, **PLAY)
    assert cli("report", "old", "new")[0] == 0
    assert len(table("atari")) == 2
    shutil.rmtree("old")
    Path("new/result.json").unlink()
    assert cli(*train, "--cnt", "--init-from=old", "--out=new")[0] == 0


def test_a_kept_model_is_that_of_a_run_stopped_there(store_path, cli, refused):
    chosen = TINY | {"data": store_path, "optim.floor": 1}  # a constant rate
    dt_cnt.train_atari(chosen | {"steps": 5, "keep_every": 2, "out": "long"})
    dt_cnt.train_atari(chosen | {"steps": 2, "out": "short"})
    kept, short = dt_cnt.load_policy("long", update=2), dt_cnt.load_policy("short")
    assert_close(kept.model.state_dict(), short.model.state_dict(), atol=0, rtol=0)
    out = cli("eval-rollout", "long", "--update=4", "--seeds=1", "--max-steps=3", "--json")[1]
    assert json.loads(out)["update"] == 4
    assert "It kept 2, 4, 5" in refused("eval-rollout", "long", "--update=3")


def test_runs_lists_each_with_its_progress_and_score(trained, cli):
    assert "no run" in cli("runs")[1]
    for name in ("played", "stopped", "damaged"):
        shutil.copytree(trained, f"runs/{name}", ignore=shutil.ignore_patterns("evals"))
    score = dt_cnt.evaluate("runs/played", seeds=3)["targets"][0]["mean"]
    Path("runs/stopped/result.json").unlink()
    Path("runs/damaged/config.json").write_text("{")
    damaged, played, stopped = json.loads(cli("runs", "--json")[1])["runs"]
    assert "not valid JSON" in damaged["error"]
    assert (played["on"], played["method"], played["score"]) == ("Breakout", "cnt", score)
    assert (stopped["finished"], stopped["update"], stopped["score"]) == (False, 6, None)
    assert "6 of 6" in cli("runs")[1]


def test_version(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == f"dt-cnt {dt_cnt.__version__}\n"


def test_tensorboard_reads_each_line_once_after_resuming(store_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    chosen = TINY | {"data": store_path, "tensorboard": True, "train.log_every": 2, "out": "run"}
    dt_cnt.train_atari(chosen)
    Path("run/result.json").unlink()
    dt_cnt.train_atari(chosen)
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    found = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [(e.step, e.value) for e in found] == [
        (x["update"], pytest.approx(x["loss"])) for x in lines
    ]


def test_evaluate_gives_what_the_command_does(trained, cli):
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("evals"))
    flags = "--seeds=2", "--max-steps=30", "--target-return=5", "--temperature=0.5", "--json"
    printed = json.loads(cli("eval-rollout", "run", *flags)[1])
    assert dt_cnt.evaluate("run", **PLAY, target_return=5, temperature=0.5) == printed
    policy = dt_cnt.load_policy("run", temperature=0.5)
    assert dt_cnt.evaluate(policy, **PLAY, target_return=[5]) == printed
    assert len(list(Path("run/evals").iterdir())) == 2
    dt_cnt.evaluate("run", **PLAY, target_return=5)
    assert cli("report", "run")[0] == 0
    assert len(table("atari")) == 2  # another temperature is another arm


def test_the_higher_the_target_the_sharper_the_choice(store_path):
    frame = dt_cnt.open_store(store_path)[0].frames[0]
    chosen = TINY | {"data": store_path}
    runs = (dt_cnt.train_atari(chosen | {"eval.sharpen": x})["run"] for x in (1, 3))
    plain, sharp = map(dt_cnt.load_policy, runs)
    low, best = sharp._agent.card.lowest_target, sharp.default_target
    for target, power in (low - 5, 1), ((low + best) / 2, 2), (best, 3), (best + 5, 3):
        for policy in (plain, sharp):
            policy.reset(target, seed=0)
            policy.act(frame)
            policy.act(frame, reward=1, executed=0)  # what remains of the target does not count
        raised = plain.probabilities**power
        assert sharp.probabilities == pytest.approx(raised / raised.sum(), rel=1e-4)


def test_probabilities_follow_the_temperature(trained, store_path):
    frame, found = dt_cnt.open_store(store_path)[0].frames[0], {}
    for temperature in (1, 0.25, 0):
        policy = dt_cnt.load_policy(trained, temperature=temperature)
        with pytest.raises(dt_cnt.UserError, match="after act"):
            _ = policy.probabilities
        policy.reset(seed=0)
        action, found[temperature] = policy.act(frame), policy.probabilities
    assert found[0.25] == pytest.approx(found[1] ** 4 / (found[1] ** 4).sum(), rel=1e-4)
    assert found[0].tolist() == torch.eye(4)[found[1].argmax()].tolist()
    assert action == found[1].argmax()
