"""When an accelerator may run."""

import torch
from torch import Tensor


def eager_cpu(x: Tensor) -> bool:
    """Say whether x is on the CPU and no graph is being traced, which would freeze NumPy's part."""
    return x.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def in_bf16() -> bool:
    return torch.is_autocast_enabled("cpu")
