"""Causal attention for play, compiled. torch's kernel is slow on narrow heads."""

import torch
from torch import Tensor

from dt_cnt.nn.fast import compiled

MIN_VALUES = 1 << 13  # a smaller pass is not worth the time that compiling takes
MAX_SIZE = 32  # of a head
MAX_TOKENS = 1024  # the kernel keeps their scores on the stack


def _by_token(x: Tensor) -> Tensor:
    """Lay (B, H, T, D) out as the kernel reads it, which a linear layer's output already is."""
    (_, _, tokens, size), row = x.shape, x.stride(2)
    if x.stride() == (tokens * row, size, row, 1):
        return x
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """Return None where the kernel does not apply. It has no gradient."""
    if torch.is_grad_enabled() or not (q.shape == k.shape == v.shape and compiled.takes(q, k, v)):
        return None
    batch, heads, tokens, size = q.shape
    suits = q.numel() >= MIN_VALUES and size <= MAX_SIZE and tokens <= MAX_TOKENS
    if not (library := suits and compiled.library("attention", D=size)):
        return None
    q, k, v = map(_by_token, (q, k, v))
    out, rows = q.new_empty(batch, tokens, heads, size), (q.stride(2), k.stride(2), v.stride(2))
    compiled.call(library.forward, (batch, tokens, heads, *rows), q, k, v, out)
    return out.transpose(1, 2)
