import os
import shutil
from functools import cache

import pytest
import torch

from dt_cnt.nn.fast import compiled


@pytest.fixture
def kernels():
    if not (compiled.POSSIBLE and shutil.which("gcc")):
        pytest.skip("the kernels need Linux, AVX2, torch's own OpenMP and gcc")


@pytest.fixture
def other_vectors(monkeypatch):
    """Where the processor has no wide vectors, gcc puts them together from narrow ones."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    flag = "-mno-avx512f" if wide else "-DLANES=16"
    monkeypatch.setattr(compiled, "FLAGS", [*compiled.FLAGS, flag])
    monkeypatch.setattr(compiled, "library", cache(compiled.library.__wrapped__))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def no_compiler(kernels, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setattr(compiled, "library", compiled.library.__wrapped__)
