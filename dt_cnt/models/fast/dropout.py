"""Dropout with cheap masks on the CPU, where torch's own take a quarter of an update."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.models.fast.tracing import eager_cpu, in_bf16

LEVELS = 1 << 16  # each element gets 16 random bits of its own


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    if not (training and rate and eager_cpu(x)):
        return F.dropout(x, rate, training)
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ())))  # so torch's seed governs it
    draws = bits.random_raw(-(-x.numel() // 4)).view(np.uint16)[: x.numel()]
    kept = torch.from_numpy((draws >= dropped).view(np.uint8)).view(x.shape)
    return x * kept.to(x.dtype).mul_(LEVELS / (LEVELS - dropped))


def attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, rate: float, is_causal: bool
) -> Tensor:
    """As `scaled_dot_product_attention`, whose fused CPU kernel has no dropout."""
    if not eager_cpu(q) or not (rate or in_bf16()):
        return F.scaled_dot_product_attention(q, k, v, visible, rate, is_causal=is_causal)
    # In bf16 the fused kernel's backward pass takes ten times as long as this, too.
    hidden = q.new_zeros(q.shape[2], k.shape[2])
    if is_causal:
        hidden = hidden.fill_(-math.inf).triu_(1)
    elif visible is not None:
        hidden = hidden.masked_fill_(~visible, -math.inf)
    queries, keys = q.flatten(0, 1) / math.sqrt(q.shape[-1]), k.flatten(0, 1)
    weights = torch.baddbmm(hidden, queries, keys.mT).softmax(-1)
    return (dropout(weights, rate) @ v.flatten(0, 1)).unflatten(0, q.shape[:2])
