"""When an accelerator may run."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

PLAIN = Tensor, nn.Parameter


def eager_cpu(x: Tensor) -> bool:
    """Say whether x is on the CPU and no graph is being traced, which would freeze NumPy's part."""
    return x.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def in_bf16() -> bool:
    return torch.is_autocast_enabled("cpu")


def readable(*tensors: Tensor) -> bool:
    """Say whether each is just its float32 values in the CPU's memory."""
    try:
        for x in tensors:
            usual = type(x) in PLAIN and x.dtype is torch.float32 and x.is_cpu
            if not usual or x.is_neg() or not x.data_ptr():  # the gradient of `sgn` has no memory
                return False
    except RuntimeError:  # nor has a sparse tensor, or one under `vmap`
        return False
    return forward_ad._current_level < 0


def ordinary(*tensors: Tensor) -> bool:
    """Say whether a forward pass over these is in float32, and under no tracing or transform."""
    if not eager_cpu(tensors[0]) or in_bf16():
        return False
    return not torch._C._are_functorch_transforms_active() and readable(*tensors)
