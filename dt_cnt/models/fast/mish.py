"""Mish from one sigmoid. torch's evaluates three transcendental functions in each pass.

With s = sigmoid(-x), tanh(softplus(x)) = 2 / (1 + s²) - 1.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from dt_cnt.models.fast.tracing import ordinary


class _Mish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        one, s = x.new_ones(()), x.neg().sigmoid_()
        gate = torch.addcmul(one, s, s).reciprocal_()
        torch.add(-one, gate, alpha=2, out=gate)
        if ctx.needs_input_grad[0]:  # the derivative is gate + x (1 - gate²) (1 - s)
            slope = torch.ops.aten.tanh_backward(x, gate)
            ctx.save_for_backward(torch.addcmul(slope, slope, s, value=-1, out=s).add_(gate))
        return gate.mul_(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        [slope] = ctx.saved_tensors
        return slope * gradient


def mish(x: Tensor) -> Tensor:
    return _Mish.apply(x) if ordinary(x) else F.mish(x)
