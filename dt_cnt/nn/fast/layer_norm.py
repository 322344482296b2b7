"""Conditional LayerNorm as one compiled pass each way.

A few steps' scales and shifts are made and used at once, while they are in the cache.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.cnt.norms import ConditionalLayerNorm
from dt_cnt.nn.fast import compiled, trials

MIN_PRODUCTS = 1_000_000  # a smaller pass is not worth the second that compiling takes
MAX_WEIGHTS = 1 << 16  # of a modulation: the kernel keeps them on the stack, and in the cache


def _formula(x: Tensor, e: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """What the kernel computes, for tokens (B, T, C) and embeddings (B, G, E)."""
    scale, shift = F.linear(e, weight).unsqueeze(2).chunk(2, -1)
    runs = F.layer_norm(x, gamma.shape).unflatten(1, (e.shape[1], -1))
    return (runs * (scale + gamma) + shift + beta).flatten(1, 2)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: ctypes.CDLL, *inputs: Tensor) -> Tensor:
        (batch, length, channels), runs = inputs[0].shape, inputs[1].shape[1]
        ctx.library, ctx.sizes = library, (batch * runs, length // runs)
        saved = inputs[0].new_empty(batch * (runs * channels + 2 * length))
        out = torch.empty_like(inputs[0])
        compiled.call(library.forward, ctx.sizes, *inputs, saved, out)
        ctx.save_for_backward(*inputs, saved)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, saved = map(Tensor.contiguous, ctx.saved_tensors)
        # With gradients on, this one is to be differentiated in its turn.
        if torch.is_grad_enabled() or not compiled.takes(gradient, saved, *inputs):
            return None, *torch.func.vjp(_formula, *inputs)[1](gradient)
        found = list(map(torch.empty_like, inputs))
        given = *inputs[:3], saved, gradient.contiguous()
        compiled.call(ctx.library.backward, ctx.sizes, *given, *found)
        return None, *found


def _prepared(norm: ConditionalLayerNorm, e: Tensor) -> tuple[Any, ...] | None:
    """Return the kernels and the layer's weights, if those suit each other and e."""
    assert norm.modulation is not None
    terms = weight, gamma, beta = norm.modulation.weight, norm.weight, norm.bias
    channels, size = gamma.numel(), e.shape[-1]
    suits = (
        e.numel() * 2 * channels >= MIN_PRODUCTS
        and weight.numel() <= MAX_WEIGHTS
        and (weight.shape, gamma.shape, beta.shape) == ((2 * channels, size), *[(channels,)] * 2)
        and 2 * channels % compiled.TILE == size % compiled.TILE == 0
        and compiled.takes(e, *terms)
    )
    library = suits and compiled.library("layer_norm", C=channels, E=size)
    return (library, *map(Tensor.contiguous, terms)) if library else None


def carrying(e: Tensor, norms: list[ConditionalLayerNorm]) -> Tensor | None:
    """Return a view of e that has these norms use the kernels, unless one of them cannot."""
    if e.ndim != 3 or not compiled.takes(e):
        return None
    view: Any = e.contiguous().view_as(e)
    view.kernels = {}
    for norm in norms:
        if getattr(norm.forward, "func", None) is not forward or not (found := _prepared(norm, e)):
            return None
        view.kernels[norm] = found
    return view


def forward(norm: ConditionalLayerNorm, x: Tensor, e: Any = None) -> Tensor:
    """Stands in for the layer's own method."""
    if prepared := getattr(e, "kernels", {}).get(norm):
        library, weight, gamma, beta = prepared
        with torch._C.DisableTorchFunction():  # or a block's replacements would see every `.shape`
            (batch, runs, _), shape = e.shape, x.shape
            fits = len(shape) == 3 and shape[::2] == (batch, *gamma.shape) and shape[1] % runs == 0
            if fits and compiled.takes(x):
                return _Compiled.apply(library, x.contiguous(), e, weight, gamma, beta)
    return type(norm).forward(norm, x, e)


def agrees(norm: ConditionalLayerNorm) -> bool:
    """Say whether this file computes what the layer does. After an edit to it, it may not."""
    if norm.modulation is None or "forward" in vars(norm) or not norm.weight.is_cpu:
        return False
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(2, 6, len(norm.weight), generator=draws) / 100  # small, so that eps shows
    e = torch.randn(2, 2, norm.modulation.weight.shape[1], generator=draws)
    return trials.agree(
        lambda one, x, e: _formula(x, e, one.modulation.weight, one.weight, one.bias),
        type(norm).forward,
        norm,
        x,
        e,
    )
