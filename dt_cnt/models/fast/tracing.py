"""When an accelerator may run."""

import torch
from torch import Tensor


def eager_cpu(x: Tensor) -> bool:
    """Say whether x is on the CPU and no graph is being traced, which would miss NumPy's work."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return x.is_cpu and not traced and not torch._C._are_functorch_transforms_active()


def in_bf16() -> bool:
    return torch.is_autocast_enabled("cpu")


def ordinary(x: Tensor) -> bool:
    """Say whether x is in float32 too, which the custom kernels need."""
    return eager_cpu(x) and x.dtype == torch.float32 and not in_bf16()
