"""Compiling this folder's C files for the processor at hand. No binary is shipped or kept."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dt_cnt.nn.fast.tracing import ordinary

# With torch's own OpenMP, a kernel shares its threads. A second set would fight them for the cores.
POSSIBLE = (Path(torch.__file__).parent / "lib" / "libgomp.so.1").exists() and (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
)
FLAGS = [
    *("-O3", "-march=native", "-mprefer-vector-width=512", "-fopenmp", "-fPIC", "-shared"),
    *("-fno-math-errno", "-fno-trapping-math"),  # unlike -ffast-math, these keep NaN and infinity
]
TILE = 64  # columns that a kernel's products take at a time, at most


@cache
def library(name: str, **constants: int) -> ctypes.CDLL | None:
    """Return None where it cannot be built, as without gcc."""
    source = Path(__file__).with_name(f"{name}.c")
    defined = [f"-D{key}={value}" for key, value in constants.items()]
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, f"{name}.so")
            command = ["gcc", *FLAGS, *defined, str(source), "-o", str(built), "-lm"]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        return None


def takes(*tensors: Tensor) -> bool:
    """Say whether a forward pass over these may use a kernel."""
    return POSSIBLE and ordinary(*tensors)


def call(kernel: Any, sizes: tuple[int, ...], *tensors: Tensor) -> None:
    """Call `kernel(long..., float *...)`. It sees each tensor's memory, and not its strides."""
    if not kernel.argtypes:
        kernel.argtypes = [ctypes.c_long] * len(sizes) + [ctypes.c_void_p] * len(tensors)
    kernel(*sizes, *map(Tensor.data_ptr, tensors))
