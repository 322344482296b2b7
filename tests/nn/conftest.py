import shutil

import pytest

from dt_cnt.nn.fast import compiled


@pytest.fixture
def kernels():
    if not (compiled.POSSIBLE and shutil.which("gcc")):
        pytest.skip("the kernels need Linux, AVX2, torch's own OpenMP and gcc")
