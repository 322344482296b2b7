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
from dt_cnt.nn.fast.tracing import readable

MIN_PRODUCTS = 1_000_000  # a smaller pass is not worth the second that compiling takes
MAX_WEIGHTS = 1 << 16  # of a modulation: the kernel keeps them on the stack, and in the cache
Sums = dict[int, Tensor]  # by the number of the backward pass


def _formula(x: Tensor, e: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """What the kernel computes, for tokens (B, T, C) and embeddings (B, G, E)."""
    scale, shift = F.linear(e, weight).unsqueeze(2).chunk(2, -1)
    runs = F.layer_norm(x, gamma.shape).unflatten(1, (e.shape[1], -1))
    return (runs * (scale + gamma) + shift + beta).flatten(1, 2)


class _Summed(torch.autograd.Function):
    """Passes e on to the kernels. They add up its gradient in `sums`, faster than autograd would.

    Each backward pass has its own sum, since one that stops short of e never takes it out.
    """

    @staticmethod
    def forward(ctx: Any, sums: Sums, e: Tensor) -> Tensor:
        ctx.sums = sums
        ctx.set_materialize_grads(False)
        return e.view_as(e)

    @staticmethod
    def backward(ctx: Any, rest: Tensor | None) -> tuple[None, Tensor | None]:
        found = ctx.sums.pop(torch._C._current_graph_task_id(), None)
        return None, rest if found is None else found if rest is None else found + rest


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[ctypes.CDLL, Sums, int, int], *inputs: Tensor) -> Tensor:
        library, _, steps, tokens = ctx.plan = plan
        saved = inputs[0].new_empty(steps * (inputs[3].numel() + 2 * tokens))
        out = torch.empty_like(inputs[0])
        compiled.call(library.forward, (steps, tokens), *inputs, saved, out)
        ctx.save_for_backward(saved, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (library, sums, steps, tokens), (saved, x, e, weight, *terms) = ctx.plan, ctx.saved_tensors
        given = x, e, weight, saved, gradient
        # With gradients on, this one is to be differentiated in its turn.
        if torch.is_grad_enabled() or not readable(*given):
            return None, *torch.func.vjp(_formula, x, e, weight, *terms)[1](gradient)
        x, e, weight, saved, gradient = dense = list(map(Tensor.contiguous, given))
        if (task := torch._C._current_graph_task_id()) not in sums:
            sums[task] = torch.zeros_like(e)
        of_x, of_weight = torch.empty_like(x), torch.empty_like(weight)
        of_terms = of_weight, x.new_empty(x.shape[2]), x.new_empty(x.shape[2])
        compiled.call(library.backward, (steps, tokens), *dense, sums[task], of_x, *of_terms)
        return None, of_x, None, *of_terms


# Past the part in Python, which serves only transforms that `compiled.takes` has ruled out.
_apply = super(torch.autograd.Function, _Compiled).apply


def _prepared(norm: ConditionalLayerNorm, e: Tensor) -> tuple[Any, ...] | None:
    """Return the kernels and the layer's weights, if those suit each other and e."""
    modulation = norm.modulation
    assert modulation is not None
    terms = weight, gamma, beta = modulation.weight, norm.weight, norm.bias
    channels, size = gamma.numel(), e.shape[-1]
    suits = (
        e.numel() * 2 * channels >= MIN_PRODUCTS
        and weight.numel() <= MAX_WEIGHTS
        and (weight.shape, gamma.shape, beta.shape) == ((2 * channels, size), *[(channels,)] * 2)
        and 2 * channels % compiled.TILE == size % compiled.TILE == 0
        and readable(*terms)
    )
    library = suits and compiled.library("layer_norm", C=channels, E=size)
    return (library, channels, *map(Tensor.contiguous, terms)) if library else None


def carrying(e: Tensor, norms: list[ConditionalLayerNorm]) -> Tensor | None:
    """Return a view of e that has these norms use the kernels, unless one of them cannot."""
    if e.ndim != 3 or not compiled.takes(e):
        return None
    kernels = {}
    for norm in norms:
        if getattr(norm.forward, "func", None) is not forward or not (found := _prepared(norm, e)):
            return None
        kernels[norm] = found
    view: Any = e.contiguous().view_as(e)
    sums: Sums = {}
    view.kernels, view.shared = kernels, (sums, _Summed.apply(sums, view), *e.shape[:2])
    return view


def forward(norm: ConditionalLayerNorm, x: Tensor, e: Any = None) -> Tensor:
    """Stands in for the layer's own method."""
    if prepared := getattr(e, "kernels", {}).get(norm):
        (library, channels, *terms), (sums, summed, batch, runs) = prepared, e.shared
        with torch._C.DisableTorchFunction():  # or a block's replacements would see every `.shape`
            shape = x.shape
            fits = len(shape) == 3 and (shape[0], shape[1] % runs, shape[2]) == (batch, 0, channels)
            if fits and compiled.takes(x):
                plan = library, sums, batch * runs, shape[1] // runs
                return _apply(plan, x.contiguous(), summed, *terms)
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
