"""A CUDA graph can neither copy from the host nor wait for a value. No GPU is needed to see either:
on torch's meta device, reading a value fails, and a tensor of the host stands out."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dt_cnt.settings import algorithms
from dt_cnt_benchmarks.gpu_check import ALGORITHMS, made_up_task

META = torch.device("meta")


class HostTensors(TorchDispatchMode):
    """Lists the operations that read a tensor of the host. Kernels take a scalar by value."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        copies = "copy" in str(function)
        if any(x.is_cpu and (x.ndim or copies) for x in tensors):
            self.found.append(str(function))
        return function(*args, **kwargs or {})


class HostValues(TorchFunctionMode):
    """Lists the tensors that are made of Python's numbers, which the dispatcher does not see."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            self.found.append(function.__name__)
        return function(*args, **kwargs or {})


def host_traffic(call):
    call()  # recording warms up too
    with HostTensors() as seen, HostValues(seen.found):
        call()
    return seen.found


def test_the_check_sees_copies_and_waits():
    x = torch.ones(3, device=META)
    assert host_traffic(lambda: x * 2) == []
    assert host_traffic(lambda: x * torch.ones(3).to(META))
    assert host_traffic(lambda: x * x.new_tensor([1, 2, 3]))
    with pytest.raises(RuntimeError):
        host_traffic(lambda: x.sum().item())


def test_the_gpu_check_has_every_algorithm():
    assert set(ALGORITHMS) >= set(algorithms.ALGORITHMS)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_pass_stays_on_the_device(name, tmp_path, monkeypatch):
    monkeypatch.setattr("dt_cnt.algos.behaviour.UPDATES", 0)
    task = made_up_task(tmp_path, name, {"batch_size": 4}, torch.device("cpu"))
    batch, hint, _ = next(task.loader.micro_batches(0, [slice(None)]))
    batch, hint = tree_map_only(torch.Tensor, lambda x: x.to(META), (batch, hint))
    task.model.to(META)
    for phase in task.phases(0):
        assert host_traffic(lambda p=phase: task.runner(p, batch, hint).sum().backward()) == []
