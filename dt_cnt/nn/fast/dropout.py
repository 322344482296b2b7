"""Dropout with cheap masks on the CPU, where torch's own take a tenth of an update."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.nn.fast.tracing import in_bf16, ordinary

LEVELS = 1 << 16  # each element gets 16 random bits of its own
BF16_VECTOR = 32  # a softmax over whole vectors is over twice as fast
MIN_WEIGHTS = 1 << 18  # of attention: with fewer, their memory does not matter


def _mask(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Return bytes that are 1 where elements are kept, and the factor that restores their mean."""
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ())))  # so torch's seed governs it
    draws = bits.random_raw(-(-like.numel() // 4)).view(np.uint16)[: like.numel()]
    kept = torch.from_numpy((draws >= dropped).view(np.uint8)).view(like.shape)
    return kept, LEVELS / (LEVELS - dropped)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Stands in for torch's function of this name."""
    if not (training and 0 < p < 1) or inplace:
        return F.dropout(input, p, training, inplace)
    kept, factor = _mask(input, p)
    return input * kept.to(input.dtype).mul_(factor)


def _mixed(weights: Tensor, kept: Tensor, values: Tensor) -> Tensor:
    return (weights * kept.to(weights.dtype)) @ values


class _Mixed(torch.autograd.Function):
    """Keeps the mask as bytes. Autograd would keep two more copies the size of the weights."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, kept: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(weights, kept, values)
        return kept.float().mul_(weights) @ values

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, kept, values = ctx.saved_tensors
        kept = kept.float()
        of_values = (weights * kept).mT @ gradient
        return (gradient @ values.mT).mul_(kept), None, of_values


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> Tensor:
    """Stands in for `scaled_dot_product_attention`, whose fused CPU kernel has no dropout."""
    usual_mask = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.ndim == 2)
    if more or not (usual_mask and dropout_p and query.shape[:-2] == key.shape[:2]):
        inputs = query, key, value, attn_mask, dropout_p, is_causal
        return F.scaled_dot_product_attention(*inputs, **more)
    hidden = query.new_zeros(query.shape[2], key.shape[2])
    if is_causal:
        hidden = hidden.fill_(-math.inf).triu_(1)
    elif attn_mask is not None:
        hidden = hidden.masked_fill_(~attn_mask, -math.inf)
    if in_bf16() and (more_keys := -key.shape[2] % BF16_VECTOR):
        key, value = (F.pad(x, (0, 0, 0, more_keys)) for x in (key, value))
        hidden = F.pad(hidden, (0, more_keys), value=-math.inf)
    queries, keys = query.flatten(0, 1) / math.sqrt(query.shape[-1]), key.flatten(0, 1)
    weights = torch.baddbmm(hidden, queries, keys.transpose(1, 2)).softmax(-1)
    kept, factor = _mask(weights, dropout_p)
    mix = _Mixed.apply if weights.numel() >= MIN_WEIGHTS and ordinary(weights, value) else _mixed
    return (mix(weights, kept, value.flatten(0, 1)) * factor).unflatten(0, query.shape[:2])
