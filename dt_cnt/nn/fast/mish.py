"""Mish from one exponential each way, compiled. On a CPU, torch's own is slow."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.nn.fast import compiled
from dt_cnt.nn.fast.tracing import readable

MIN_VALUES = 1 << 14  # with fewer, the calls cost what the kernel saves


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    return x if x.stride() == like.stride() else torch.empty_like(like).copy_(x)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: ctypes.CDLL, x: Tensor) -> Tensor:
        ctx.library, out = library, torch.empty_like(x)  # in x's layout, without any gaps
        compiled.call(library.forward, (x.numel(),), _laid_out(x, out), out)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        [x] = ctx.saved_tensors
        # With gradients on, this one is to be differentiated in its turn.
        if torch.is_grad_enabled() or not readable(x, gradient):
            return None, torch.func.vjp(F.mish, x)[1](gradient)[0]
        of_x = torch.empty_like(x)
        inputs = _laid_out(x, of_x), _laid_out(gradient, of_x)
        compiled.call(ctx.library.backward, (x.numel(),), *inputs, of_x)
        return None, of_x


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Stands in for torch's function of this name, in training."""
    wanted = not inplace and compiled.takes(input) and input.requires_grad
    if wanted and input.numel() >= MIN_VALUES and (library := compiled.library("mish")):
        return _Compiled.apply(library, input)
    return F.mish(input, inplace)


def forward(layer: nn.Mish, input: Tensor) -> Tensor:
    """Stands in for the layer's own method."""
    return mish(input, layer.inplace)
