"""A linear layer over gathered rows, which never holds all of them in memory.

A convolution's receptive fields overlap, so together they take many times the memory of its input.
Here a few at a time are gathered and used while in the cache, and gathered again for the gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dt_cnt.models.fast import linear
from dt_cnt.models.fast.tracing import ordinary

FIELDS_AT_A_TIME = 2048
MIN_VALUES = 1 << 22  # a smaller layer fits in the cache whole
Gather = Callable[[Tensor, Tensor], Tensor]


def _rows(x: Tensor, sources: Tensor) -> Tensor:
    return x.index_select(0, sources.flatten()).view(len(sources), -1)


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gather: Gather, x: Tensor, sources: Tensor, *weights: Tensor) -> Tensor:
        ctx.gather = gather
        ctx.save_for_backward(x, sources, weights[0])
        return torch.cat(
            [linear.product(gather(x, s), *weights) for s in sources.split(FIELDS_AT_A_TIME)]
        )

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, sources, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        grad_x = gradient.new_zeros(x.shape) if ctx.needs_input_grad[1] else None
        grad_weight = gradient.new_zeros(weight.shape)
        for part, grad_out in zip(
            sources.split(FIELDS_AT_A_TIME), gradient.split(FIELDS_AT_A_TIME), strict=True
        ):
            grad_weight += linear.product(grad_out.t(), ctx.gather(x, part).t())
            if grad_x is not None:
                grad_fields = linear.product(grad_out, weight.t())
                grad_x.index_add_(0, part.flatten(), grad_fields.view(-1, x.shape[1]))
        return None, grad_x, None, grad_weight, gradient.sum(0) if ctx.needs_input_grad[4] else None


def layer(
    x: Tensor, sources: Tensor, weight: Tensor, bias: Tensor | None, gather: Gather = _rows
) -> Tensor:
    """Apply a linear layer to U fields. `sources` (U, K) names each field's rows of x (N, C).

    Another `gather` may make the fields in any way, if nothing that it reads needs a gradient.
    """
    if len(sources) * weight.shape[1] >= MIN_VALUES and ordinary(weight):
        return _InParts.apply(gather, x, sources, weight, bias)
    return linear.linear(gather(x, sources), weight, bias)
