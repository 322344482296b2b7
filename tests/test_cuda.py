"""What only a GPU can show. `make gpu-check` runs this file."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import dt_cnt
from dt_cnt.engine.loop import Loop
from dt_cnt.errors import DivergedError, UserError
from dt_cnt.runs import Run
from dt_cnt.runtime.devices import computing
from dt_cnt.vision import shapes
from dt_cnt_benchmarks.gpu_check import ALGORITHMS, made_up_task
from tests.helpers import TINY, as_flags
from tests.tasks import atari_task, loss_of, vision_task
from tests.vision import writers

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a CUDA device, and pytest's --gpu"
)
SMALL = writers.TINY | {"data.train_images": 20, "data.test_images": 8}
EXACT = {"train.tf32": "none", "train.deterministic": True}


@pytest.fixture(params=["atari", "atari prefetched", "resnet9", "vit"])
def make(request, store_path):
    def task(device="cuda", **changes):
        chosen = {"cnt": True, "cnt.init": "xavier", "model.dropout": 0, "steps": 40} | changes
        if request.param.startswith("atari"):
            chosen["data.kept_in"] = "auto" if request.param == "atari" else "memory"
            return atari_task(dt_cnt.open_store(store_path), chosen, device=device)
        chosen |= {"data.flip": True, "data.pad": 2, "data.mixup": 1, "optim.lr": 1e-3}
        return vision_task(device, model=request.param, **chosen)

    return task


def losses(task, updates=4):
    loop, found = Loop(task, Run("run"), task.settings.train), []
    with computing(task.settings.train, task.device):
        for _ in range(updates):
            loop.update()
            found.append(loop.mean_losses()["loss"])
    return found


def test_a_gpu_trains_as_the_cpu_does(make):
    assert losses(make(**EXACT)) == pytest.approx(losses(make("cpu")), rel=1e-4)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_trains_as_on_the_cpu_and_as_a_graph(name, tmp_path):
    def task(device, **changes):
        return made_up_task(tmp_path, name, EXACT | changes, torch.device(device))

    plain = losses(task("cuda"))
    assert plain == pytest.approx(losses(task("cpu")), rel=0.2)  # each draws noise in its own way
    if ALGORITHMS[name].graphs:
        graphed = task("cuda", **{"train.cuda_graphs": True})
        assert losses(graphed) == pytest.approx(plain, rel=1e-4)
        assert graphed.runner._graphs is not None


@pytest.mark.parametrize("frames", ["scaled", "standardised", "by-pixel"])
def test_accelerated_gradients_equal_those_of_the_plain_model_on_the_cpu(frames, store_path):
    def gradients(device, fast):
        chosen = {"cnt": True, "cnt.init": "xavier", "model.dropout": 0, "train.fast": fast}
        chosen |= EXACT | {"batch_size": 16, "model.frames": frames, "model.channels": [8, 8, 8]}
        task = atari_task(dt_cnt.open_store(store_path), chosen, device=device)
        with computing(task.settings.train, task.device):
            loss_of(task, 0).backward()
        return {name: weight.grad.cpu() for name, weight in task.model.named_parameters()}

    assert_close(gradients("cuda", True), gradients("cpu", False), rtol=1e-3, atol=1e-5)


def test_graphs_leave_the_same_weights_and_averages(make):
    plain, graphed = (make(**EXACT, **{"train.cuda_graphs": on}) for on in (False, True))
    assert losses(graphed) == pytest.approx(losses(plain), rel=1e-6)
    assert graphed.runner._graphs is not None
    assert_close(graphed.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("names", ["", "bf16", "cuda_graphs", "bf16 cuda_graphs compile"])
def test_the_fast_settings_agree_and_never_wait(names, make):
    torch.compiler.reset()
    task = make(**{f"train.{name}": True for name in names.split()})
    assert losses(task) == pytest.approx(losses(make(**EXACT)), rel=0.02)
    loop = Loop(task, Run("run"), task.settings.train)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(35):  # a pass's end included
            loop.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("task", ["atari", "vision"])
def test_a_deterministic_run_resumes_exactly(task, graphs, store_path, monkeypatch):
    train = dt_cnt.train_atari if task == "atari" else dt_cnt.train_vision
    chosen = TINY | {"data": store_path} if task == "atari" else SMALL | {"model.dropout": 0.1}
    chosen |= {"cnt": True, "steps": 6, "train.deterministic": True, "train.cuda_graphs": graphs}
    train(chosen | {"out": "whole"})
    update = Loop.update

    def stop_after_three(loop):
        if loop.state.update == 3:
            raise KeyboardInterrupt
        update(loop)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "update", stop_after_three)
        with pytest.raises(KeyboardInterrupt):
            train(chosen | {"out": "stopped"})
    train(chosen | {"out": "stopped"})
    found, expected = (load_file(f"{name}/model.safetensors") for name in ("stopped", "whole"))
    assert_close(found, expected, atol=0, rtol=0)
    assert not torch.are_deterministic_algorithms_enabled()


def test_graphs_draw_new_dropout_masks(store_path):
    task = atari_task(dt_cnt.open_store(store_path), {"train.cuda_graphs": True}, device="cuda")
    assert loss_of(task, 0).item() != loss_of(task, 0).item()


def test_divergence_is_noticed(store_path):
    with pytest.raises(DivergedError):
        dt_cnt.train_atari(TINY | {"data": store_path, "optim.lr": 1e30})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_trained_on_cuda_plays_on_either(device, store_path, cli):
    chosen = TINY | {"eval_episodes": 2, "eval.max_steps": 30, "eval.device": device}
    assert cli("train-atari", *as_flags(chosen), "--data", store_path, "--cnt", "--out=run")[0] == 0
    code, out, _ = cli("eval-rollout", "run", f"--device={device}", "--max-steps=9", "--json")
    assert code == 0
    assert json.loads(out)["targets"][0]["steps"] == [9] * 10


@pytest.mark.parametrize("model", ["resnet9", "vit"])
def test_a_model_trained_on_cuda_classifies_on_the_cpu(model):
    chosen = {"cnt": True, "device": "cuda", "model": model, "data.mixup": 1, "data.pad": 2}
    classifier = dt_cnt.load_classifier(dt_cnt.train_vision(SMALL | chosen)["run"])
    assert classifier.classify(np.zeros((64, 64), np.uint8)).label in shapes.CLASSES


def test_a_model_that_reads_a_value_cannot_be_graphed(store_path):
    """It comes last, since a failed recording can upset torch's random stream."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.zeros(4))

        def forward(self, returns_to_go, states, actions, first_step):
            return self.table.expand(*actions.shape, 4) * returns_to_go.max().item()

    with pytest.raises(UserError, match=r"train\.cuda_graphs"):
        dt_cnt.train_atari(TINY | {"data": store_path, "train.cuda_graphs": True}, Reader())
