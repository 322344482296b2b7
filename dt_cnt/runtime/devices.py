"""Choosing the device, and recording what a run ran on."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

import torch

from dt_cnt.errors import UserError
from dt_cnt.settings.common import Compute


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise UserError(f"--device takes auto, cpu, cuda or cuda:N, not {name!r}.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"--device {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices. "
            "Use --device cpu."
        )
    return device


def has_bf16() -> bool:
    """Say whether the CPU has bfloat16 instructions: AVX512-BF16, AMX or Arm's."""
    return any(on for name, on in torch.cpu.get_capabilities().items() if "bf16" in name)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def computing(settings: Compute, device: torch.device) -> Iterator[None]:
    """Make a GPU the current one, with the run's precision and determinism, and then undo that."""
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    conv, matmul = backends.cudnn.conv, backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision
    deterministic = torch.are_deterministic_algorithms_enabled()
    conv.fp32_precision = "ieee" if settings.tf32 == "none" else "tf32"
    matmul.fp32_precision = "tf32" if settings.tf32 == "all" else "ieee"
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # as cuBLAS asks
        torch.use_deterministic_algorithms(True)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        conv.fp32_precision, matmul.fp32_precision = before
        torch.use_deterministic_algorithms(deterministic)


def describe_machine(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("dt-cnt", "torch", "numpy", "h5py", "ale-py", "gymnasium"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = {
        "system": platform.platform(),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
    }
    return {"versions": versions, "hardware": hardware}
