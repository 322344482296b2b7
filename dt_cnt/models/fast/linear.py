"""Linear layers that go through oneDNN.

torch sends float32 products to MKL, which on AMD's processors leaves AVX-512 unused.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.models.fast.tracing import ordinary

WORTHWHILE = torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_PRODUCTS = 5_000_000  # in smaller layers, setting oneDNN up costs what it saves


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute rows @ weight.T + bias, by oneDNN unless the result needs a gradient."""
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
        gradient, grad_weight = gradient.contiguous(), None
        # The first factor is copied, so that is the narrower one.
        if wanted[1] and gradient.shape[1] <= rows.shape[1]:
            grad_weight = product(gradient.t(), rows.t())
        elif wanted[1]:
            grad_weight = product(rows.t(), gradient.t()).t()
        grad_rows = product(gradient, weight.t()) if wanted[0] else None
        return grad_rows, grad_weight, gradient.sum(0) if wanted[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (WORTHWHILE and ordinary(x)) or x.numel() * len(weight) < MIN_PRODUCTS:
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return _Linear.apply(rows, weight.contiguous(), bias).view(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
