"""Dropout with cheap masks on the CPU, where torch's own take a tenth of an update."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.nn.tracing import being_traced

LEVELS = 1 << 16  # each element gets 16 random bits of its own


def _cheap(x: Tensor, rate: float) -> bool:
    return rate > 0 and x.is_cpu and not being_traced()


def _mask(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Return ones where elements are kept, and the factor that restores their mean."""
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ())))  # so torch's seed governs it
    draws = bits.random_raw(-(-like.numel() // 4)).view(np.uint16)[: like.numel()]
    kept = torch.from_numpy((draws >= dropped).view(np.uint8)).view(like.shape)
    return kept.to(like.dtype), LEVELS / (LEVELS - dropped)


def add_dropped(x: Tensor, branch: Tensor, rate: float) -> Tensor:
    """Return x + dropout(branch)."""
    if not _cheap(branch, rate):
        return x + F.dropout(branch, rate)
    kept, factor = _mask(branch, rate)
    return x + branch * kept.mul_(factor)


def attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, causal: bool, rate: float
) -> Tensor:
    """Attention (B, H, R, D), with dropout on its weights."""
    if not _cheap(q, rate):
        return F.scaled_dot_product_attention(q, k, v, visible, rate, is_causal=causal)
    # The CPU's fused kernel has no dropout.
    hidden = q.new_zeros(q.shape[2], k.shape[2])
    if causal:
        hidden = hidden.fill_(-math.inf).triu_(1)
    elif visible is not None:
        hidden = hidden.masked_fill_(~visible, -math.inf)
    keys = k.flatten(0, 1).transpose(1, 2)
    weights = torch.baddbmm(hidden, q.flatten(0, 1) / math.sqrt(q.shape[-1]), keys).softmax(-1)
    kept, factor = _mask(weights, rate)
    return ((weights * kept) @ v.flatten(0, 1) * factor).unflatten(0, q.shape[:2])
