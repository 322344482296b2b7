"""A branch of the hint's embedding (Linear, Mish, Linear, Mish) as one compiled pass each way.

Its layers are so small that calling them takes longer than their arithmetic.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.nn.fast import compiled, mish, trials
from dt_cnt.nn.fast.tracing import readable

LAYERS = [nn.Linear, nn.Mish, nn.Linear, nn.Mish]
MIN_ROWS = 256  # a smaller pass is not worth the second that compiling takes
MAX_SIZE = 256  # of inputs and outputs: the kernel keeps the weights on the stack


def _formula(x: Tensor, *weights: Tensor) -> Tensor:
    return F.mish(F.linear(F.mish(F.linear(x, *weights[:2])), *weights[2:]))


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: ctypes.CDLL, x: Tensor, *weights: Tensor) -> Tensor:
        width, inputs = weights[0].shape
        ctx.library, ctx.sizes = library, (x.numel() // inputs, inputs)
        saved, out = x.new_empty(ctx.sizes[0], 3 * width), x.new_empty(*x.shape[:-1], width)
        compiled.call(library.forward, ctx.sizes, x, *weights, saved, out)
        ctx.save_for_backward(saved, x, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, x, *weights = map(Tensor.contiguous, ctx.saved_tensors)
        # With gradients on, this one is to be differentiated in its turn.
        if torch.is_grad_enabled() or not readable(gradient, saved, x, *weights):
            return None, *torch.func.vjp(_formula, x, *weights)[1](gradient)
        found = list(map(torch.empty_like, weights))
        given = x, weights[2], saved, gradient.contiguous()
        compiled.call(ctx.library.backward, ctx.sizes, *given, *found)
        return None, None, *found


def _untouched(layer: nn.Module) -> bool:
    own = vars(layer).get("forward")
    return not trials.hooked(layer) and (own is None or getattr(own, "func", None) is mish.forward)


def forward(branch: nn.Sequential, input: Tensor) -> Tensor:
    """Stands in for the module's own method, in training."""
    layers: list[Any] = list(branch)
    usual = list(map(type, layers)) == LAYERS and all(map(_untouched, layers))
    if usual and torch.is_grad_enabled() and compiled.takes(input) and not input.requires_grad:
        weights = layers[0].weight, layers[0].bias, layers[2].weight, layers[2].bias
        width, inputs = weights[0].shape
        suits = (
            readable(*weights)
            and [w.shape for w in weights[1:]] == [(width,), (width, width), (width,)]
            and input.shape[-1:] == (inputs,)
            and input.numel() >= MIN_ROWS * inputs > 0
            and max(width, inputs) <= MAX_SIZE
            and width % compiled.TILE == 0
        )
        if suits and (library := compiled.library("branch", W=width)):
            return _Compiled.apply(library, *map(Tensor.contiguous, (input, *weights)))
    return nn.Sequential.forward(branch, input)
