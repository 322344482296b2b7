"""What of the GPU path a CPU can show: one graph, fixed shapes, bf16, and no wait for a result."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from dt_cnt import open_store
from dt_cnt.engine.loop import Loop
from dt_cnt.runs import Run
from tests.tasks import atari_task, loss_of, vision_task


@pytest.fixture(params=["atari", "resnet9", "vit"])
def make(request, store_path):
    def task(device="cpu", **train):
        chosen = {f"train.{key}": value for key, value in train.items()}
        chosen |= {"cnt": True, "cnt.init": "xavier", "model.dropout": 0}
        if request.param == "atari":
            chosen |= {"data.kept_in": "device", "steps": 40}
            return atari_task(open_store(store_path), chosen, device=device)
        chosen |= {"data.flip": True, "data.pad": 2, "data.mixup": 1, "steps": 40}
        return vision_task(device, model=request.param, **chosen)

    return task


def losses(task, updates=3):
    loop, found = Loop(task, Run("run"), task.settings.train), []
    for _ in range(updates):
        loop.update()
        found.append(loop.mean_losses()["loss"])
    return found


def test_a_whole_pass_compiles_to_one_graph_with_the_same_losses(make, monkeypatch):
    torch.compiler.reset()
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model, **kw: real(model, **kw, backend=counter, fullgraph=True)
    )
    compiled = losses(make(compile=True), 35)  # short episodes and a pass's end included
    assert counter.frame_count == 1
    assert compiled[:3] == pytest.approx(losses(make()), rel=1e-4)


def test_bf16_is_close_and_leaves_the_weights_in_float32(make):
    task, exact = make(bf16=True), losses(make())
    rounded = losses(task)
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.005)
    assert {parameter.dtype for parameter in task.model.parameters()} == {torch.float32}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output} & set(func.tags) or "nonzero" in str(func):
            self.waits.append(func)
        return func(*args, **kwargs or {})


def test_no_operation_of_an_update_needs_a_value_on_the_host(make):
    task = make(fast=False)  # as on a GPU
    with Recorder() as recorder:
        loss_of(task, 0).backward()
        assert recorder.waits == []
        torch.ones(()).item()
    assert len(recorder.waits) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"data.kept_in": "disk"},
        {"data.prefetch": True},
        {"data.kept_in": "disk", "data.prefetch": True},
    ],
    ids=str,
)
def test_where_the_frames_are_changes_nothing(changes, store_path):
    chosen = {"cnt": True, "train.micro_batch": 3}
    usual, other = (atari_task(open_store(store_path), chosen | c) for c in ({}, changes))
    assert losses(other, 6) == losses(usual, 6)
    assert_close(other.model.state_dict(), usual.model.state_dict(), atol=0, rtol=0)


def test_hints_are_drawn_on_the_cpu_wherever_the_frames_are(store_path, monkeypatch):
    """The meta device stands in for a GPU. It holds no values, so watch the draws themselves."""
    draws, randn = [], torch.randn
    tasks = [atari_task(open_store(store_path), {"cnt": True}) for _ in range(2)]
    tasks[1].windows.move(torch.device("meta"))
    monkeypatch.setattr(torch, "randn", lambda *a, **k: draws.append(randn(*a, **k)) or draws[-1])
    assert [task.loader._draw(3)[2]["y"].device.type for task in tasks] == ["cpu", "meta"]
    assert torch.equal(*draws)


def test_a_run_that_asks_for_graphs_and_gets_none_says_so(make, capsys):
    assert losses(make(cuda_graphs=True)) == losses(make())
    assert "no CUDA graphs" in "".join(capsys.readouterr())


@pytest.mark.parametrize("has", [False, True])
def test_bf16_says_where_it_would_be_slower(has, store_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has, "avx2": True})
    atari_task(open_store(store_path), {"train.bf16": True})
    assert ("slower" in "".join(capsys.readouterr())) != has
