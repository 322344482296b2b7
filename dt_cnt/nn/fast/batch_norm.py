"""Conditional BatchNorm of channels-last maps, with its scale and shift in the same pass.

A channels-last map with few channels gives torch's kernels very short inner loops. Here a map is
viewed as rows (B, H, W * C), and what belongs to a channel is repeated W times to fit a row.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dt_cnt.cnt.norms import BATCH_NORM_EPS, BATCH_NORM_MOMENTUM, ConditionalBatchNorm
from dt_cnt.nn.fast.tracing import ordinary


def _rows(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(2)


def _map(rows: Tensor, channels: int) -> Tensor:
    return rows.unflatten(2, (-1, channels)).permute(0, 3, 1, 2)


def _tiled(by_channel: Tensor, rows: Tensor) -> Tensor:
    """Make (C,) or (B, C) broadcast against rows."""
    return by_channel.unsqueeze(-2).tile(rows.shape[2] // by_channel.shape[-1])


def _sums(rows: Tensor, channels: int) -> Tensor:
    """Return each example's sum over its map, (B, C)."""
    return rows.sum(1).unflatten(1, (-1, channels)).sum(1)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, running_mean: Tensor, running_var: Tensor
    ) -> Tensor:
        rows, channels = _rows(x), x.shape[1]
        count = x.numel() // channels
        mean = _sums(rows, channels).sum(0) / count
        centred = rows - _tiled(mean, rows)
        out = centred.square()
        variance = _sums(out, channels).sum(0) / count
        running_mean.lerp_(mean, BATCH_NORM_MOMENTUM)
        running_var.lerp_(variance * (count / (count - 1)), BATCH_NORM_MOMENTUM)
        inverse_std = (variance + BATCH_NORM_EPS).rsqrt()
        gain = scale * inverse_std
        ctx.save_for_backward(centred, gain, inverse_std)
        torch.addcmul(_tiled(shift, rows), centred, _tiled(gain, rows), out=out)
        return _map(out, channels)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        centred, gain, inverse_std = ctx.saved_tensors
        rows, channels = _rows(gradient), gradient.shape[1]
        count = gradient.numel() // channels
        out = rows * centred
        of_shift, of_scale = _sums(rows, channels), _sums(out, channels) * inverse_std
        # Every input also moves the batch's mean and its variance.
        through_mean = (gain * of_shift).sum(0) / -count
        through_variance = (gain * of_scale).sum(0) * inverse_std / -count
        torch.addcmul(_tiled(through_mean, rows), centred, _tiled(through_variance, rows), out=out)
        out.addcmul_(rows, _tiled(gain, rows))
        return _map(out, channels), of_scale, of_shift, None, None


class BatchNorm(ConditionalBatchNorm):
    """The same layer for maps (B, C, H, W), faster in training."""

    def forward(self, x: Tensor, e: Tensor | None = None) -> Tensor:
        if not (self.training and ordinary(x) and len(x) > 1):
            return super().forward(x, e)
        scale, shift = (part.expand(x.shape[:2]) for part in self.scale_and_shift(e))
        return _BatchNorm.apply(x, scale, shift, self.running_mean, self.running_var)
