"""Conditional BatchNorm in fewer passes over memory.

Normalising and then modulating are one product and one sum for each example and channel, and so is
the gradient of each input. The normalised activations are never stored.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.cnt.norms import ConditionalBatchNorm
from dt_cnt.nn.fast import compiled, trials
from dt_cnt.nn.fast.tracing import eager_cpu, in_bf16

Running = tuple[Tensor, Tensor]  # the mean and the variance
MOMENTUM, EPS = 0.1, 1e-5  # torch's
MIN_VALUES = 1 << 13  # of one example: with fewer, the calls cost what the passes save
WIDE = 64  # channels that are enough for vector instructions


def _rows(x: Tensor) -> Tensor:
    """View images (B, C, H, W) as (B, H * W, C), or with few channels as (B, H, W * C)."""
    last = x.permute(0, 2, 3, 1)
    return last.flatten(1, 2) if x.shape[1] >= WIDE else last.flatten(2)


def _spread(factor: Tensor, x: Tensor) -> Tensor:
    return factor if x.shape[1] >= WIDE else factor.tile(x.shape[3])


def _affine(x: Tensor, slope: Tensor, offset: Tensor, out: Tensor) -> Tensor:
    torch.addcmul(_spread(offset, x), _rows(x), _spread(slope, x), out=_rows(out))
    return out


def _sums(x: Tensor) -> Tensor:
    """Sum each example's channels over the image."""
    return _rows(x).sum(1).reshape(len(x), -1, x.shape[1]).sum(1)


def _scaled(x: Tensor, scale: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, training=True) * scale[..., None, None]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, running: Running) -> Tensor:
        mean, variance = torch.batch_norm_update_stats(x, *running, MOMENTUM)
        inverse = (variance + EPS).rsqrt_()
        gain = (scale * inverse)[:, None]
        ctx.save_for_backward(x, scale, gain, mean, inverse)
        return _affine(x, gain, shift[:, None] - mean * gain, torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, gain, mean, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():  # this gradient is to be differentiated in its turn
            return *torch.func.vjp(_scaled, x, scale)[1](gradient), gradient.sum((2, 3)), None
        x, gradient = (part.contiguous(memory_format=torch.channels_last) for part in (x, gradient))
        large = x.shape[1] >= WIDE and x[0].numel() >= MIN_VALUES
        wanted = (
            large
            and gain.numel() == len(x) * x.shape[1]
            and compiled.takes(x, gradient, gain, mean, inverse)
        )
        kernels, sizes = wanted and compiled.library("norms"), (len(x), x[0, 0].numel(), x.shape[1])
        if kernels:
            of_x, (of_shift, of_scale) = torch.empty_like(x), x.new_zeros(2, *x.shape[:2])
            compiled.call(kernels.sums, sizes, x, gradient, mean, of_shift, of_scale)
        else:
            of_x, of_shift = gradient * x, _sums(gradient)
            of_scale = _sums(of_x) - mean * of_shift
        of_scale = of_scale * inverse
        # Every input also moves the batch's variance and mean.
        count = x[:, 0].numel()
        slope = (gain[:, 0] * of_scale).sum(0) * inverse / -count
        offset = (gain[:, 0] * of_shift).sum(0) / -count - mean * slope
        if kernels:
            factors = map(Tensor.contiguous, (gain, slope, offset))
            compiled.call(kernels.combine, sizes, x, gradient, *factors, of_x)
        else:
            _rows(_affine(x, slope, offset, of_x)).addcmul_(_rows(gradient), _spread(gain, x))
        return of_x, of_scale, of_shift, None


def _fused(norm: ConditionalBatchNorm, x: Tensor, e: Tensor | None) -> Tensor:
    assert norm.modulation is not None
    affine = norm.modulation(e, norm.weight, norm.bias)
    return _Fused.apply(x, *affine, (norm.running_mean, norm.running_var))


def forward(norm: ConditionalBatchNorm, x: Tensor, e: Tensor | None = None) -> Tensor:
    """Stands in for the layer's own method."""
    if (
        eager_cpu(x)
        and norm.training
        and norm.modulation is not None
        and e is not None
        and not in_bf16()
        and x.is_contiguous(memory_format=torch.channels_last)
        and x.numel() >= MIN_VALUES * len(x)
    ):
        return _fused(norm, x, e)
    return type(norm).forward(norm, x, e)


def agrees(norm: ConditionalBatchNorm) -> bool:
    """Say whether this file computes what the layer does. After an edit to it, it may not."""
    if norm.modulation is None or not norm.weight.is_cpu:
        return False
    draws = torch.Generator().manual_seed(0)
    x = torch.rand(3, 2, 2, len(norm.weight), generator=draws).permute(0, 3, 1, 2) / 10
    e = torch.randn(3, norm.modulation.unread + norm.modulation.weight.shape[1], generator=draws)
    return trials.agree(_fused, type(norm).forward, norm, x, e)
