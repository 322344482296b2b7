"""Linear layers that go through oneDNN, on AMD processors with AVX-512.

torch sends float32 matrix products to MKL. On these processors oneDNN is about twice as fast. On
Intel's it is the slower.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.nn.fast.tracing import in_bf16

WORTHWHILE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.cpu.get_capabilities()["sse4a"]  # which only AMD has
)
MIN_PRODUCTS = 5_000_000  # in smaller layers, setting oneDNN up costs what it saves


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN's has no gradient, so it is not for one that is to be differentiated in its turn."""
    if torch.is_grad_enabled() or not WORTHWHILE:
        return F.linear(rows, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        gradient, of_weight = gradient.contiguous(), None
        # The first factor is copied, so that is the narrower one.
        if wanted[1] and gradient.shape[1] <= rows.shape[1]:
            of_weight = product(gradient.t(), rows.t())
        elif wanted[1]:
            of_weight = product(rows.t(), gradient.t()).t()
        of_rows = product(gradient, weight.t()) if wanted[0] else None
        return of_rows, of_weight, gradient.sum(0) if wanted[2] else None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands in for torch's function of this name."""
    small = input.numel() * len(weight) < MIN_PRODUCTS
    usual = input.dtype == torch.float32 and weight.ndim == 2 and not in_bf16()
    if small or not usual or torch._C._are_functorch_transforms_active():
        return F.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1]).contiguous()
    return _Linear.apply(rows, weight.contiguous(), bias).view(*input.shape[:-1], -1)
