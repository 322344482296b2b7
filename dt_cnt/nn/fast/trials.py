"""Finding out whether an edit has changed a layer that an accelerator stands in for."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn


def hooked(layer: nn.Module) -> bool:
    hooks = layer._forward_pre_hooks, layer._forward_hooks
    return any((*hooks, layer._backward_pre_hooks, layer._backward_hooks))


def _close(found: list[Tensor], expected: list[Tensor]) -> bool:
    pairs = zip(found, expected, strict=True)
    return all(a.shape == b.shape and a.allclose(b, 1e-3, 1e-4) for a, b in pairs)


def _results(
    way: Callable[..., Tensor],
    layer: nn.Module,
    inputs: tuple[Tensor, ...],
    redraw: bool,
    training: bool,
) -> list[Tensor]:
    """Return the output, the gradients of the inputs and weights, and the buffers."""
    layer = copy.deepcopy(layer).cpu().float().train(training).requires_grad_()
    draws = torch.Generator().manual_seed(1)
    for weight in layer.parameters() if redraw else ():
        weight.data.normal_(0, 0.1, generator=draws)
    inputs = tuple(x.clone().requires_grad_(x.is_floating_point()) for x in inputs)
    with torch.random.fork_rng([]):
        out = way(layer, *inputs)
    loss = (out.flatten() * torch.randn(out.numel(), generator=draws)).sum()
    leaves = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
    return [out, *torch.autograd.grad(loss, leaves, materialize_grads=True), *layer.buffers()]


def agree(
    fast: Callable[..., Any],
    plain: Callable[..., Any],
    layer: nn.Module,
    *inputs: Tensor,
    close: Callable[[list[Tensor], list[Tensor]], bool] = _close,
    redraw: bool = True,
    training: bool = True,
) -> bool:
    """Compare a pass and its gradients in each way, called as `way(copy, *inputs)`.

    With `redraw` the copies of the layer get random weights, since zeros would hide most edits.
    """
    edits = RuntimeError, ValueError, TypeError, IndexError, AttributeError  # to weights or shapes
    with suppress(*edits), torch.inference_mode(False), torch.enable_grad():
        return close(*(_results(way, layer, inputs, redraw, training) for way in (fast, plain)))
    return False
