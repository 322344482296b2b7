"""A linear layer over gathered rows, which never holds them all.

A convolution's fields overlap, so they take many times the memory of its input. Here a few at a
time are gathered and used while they are in the cache, and gathered again for the gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dt_cnt.models.fast import linear
from dt_cnt.models.fast.tracing import ordinary

PLUGIN_NAME = 2048  # fields
MIN_VALUES = 1 << 22  # fewer stay in the cache as they are
Gather = Callable[[Tensor, Tensor], Tensor]


def _rows(x: Tensor, sources: Tensor) -> Tensor:
    return x.index_select(0, sources.flatten()).view(len(sources), -1)


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gather: Gather, x: Tensor, sources: Tensor, *weights: Tensor) -> Tensor:
        ctx.gather = gather
        ctx.save_for_backward(x, sources, weights[0])
        return torch.cat(
            [linear.product(gather(x, s), *weights) for s in sources.split(PLUGIN_NAME)]
        )

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, sources, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        of_x = gradient.new_zeros(x.shape) if ctx.needs_input_grad[1] else None
        of_weight = gradient.new_zeros(weight.shape)
        for part, of_out in zip(
            sources.split(PLUGIN_NAME), gradient.split(PLUGIN_NAME), strict=True
        ):
            of_weight += linear.product(of_out.t(), ctx.gather(x, part).t())
            if of_x is not None:
                of_fields = linear.product(of_out, weight.t())
                of_x.index_add_(0, part.flatten(), of_fields.view(-1, x.shape[1]))
        return None, of_x, None, of_weight, gradient.sum(0) if ctx.needs_input_grad[4] else None


def layer(
    x: Tensor, sources: Tensor, weight: Tensor, bias: Tensor | None, gather: Gather = _rows
) -> Tensor:
    """Apply a linear layer to U fields. `sources` (U, K) names each field's rows of x (N, C).

    Another `gather` may make the fields in any way, if nothing that it reads needs a gradient.
    """
    if len(sources) * weight.shape[1] >= MIN_VALUES and ordinary(weight):
        return _InParts.apply(gather, x, sources, weight, bias)
    return linear.linear(gather(x, sources), weight, bias)
