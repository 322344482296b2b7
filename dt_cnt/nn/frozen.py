"""A trained causal transformer, laid out for play: the same output for half the work.

With no gradients to keep, sums happen in place and buffers are reused, so they stay in the cache.
"""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.nn.linear import FrozenLinear
from dt_cnt.nn.transformer import Block, Transformer

KEY_MULTIPLE = 16  # the CPU's attention is a third faster on whole vectors of keys


class FrozenTransformer:
    """Make a new one after the weights have changed."""

    @torch.no_grad()
    def __init__(self, transformer: Transformer) -> None:
        self.blocks = cast(list[Block], list(transformer.blocks))
        self.norms = [n for block in self.blocks for n in (block.attention_norm, block.mlp_norm)]
        self.norms.append(transformer.norm)
        self.layers = []
        for b in self.blocks:
            joined = FrozenLinear(
                torch.cat([b.query.weight, b.key_value.weight]),
                torch.cat([b.query.bias, b.key_value.bias]),
            )
            rest = b.attention_out, b.mlp_in, b.mlp_out
            self.layers.append((joined, *(FrozenLinear(one.weight, one.bias) for one in rest)))
        self._room = transformer.norm.weight.new_empty(0)
        if read := next((norm.modulation for norm in self.norms if norm.modulation), None):
            nothing = torch.zeros_like(read.weight)
            self.modulation = (
                torch.cat([n.modulation.weight if n.modulation else nothing for n in self.norms]),
                torch.cat([part for norm in self.norms for part in (norm.weight, norm.bias)]),
            )

    def affines(self, e: Tensor) -> Tensor:
        """Return every norm's scale and shift (..., norms, 2, C) for embeddings e (..., E)."""
        return F.linear(e, *self.modulation).unflatten(-1, (len(self.norms), 2, -1))

    def _norm(self, index: int, x: Tensor, affines: Tensor | None) -> Tensor:
        """Normalise tokens x (N, C), in equal runs for each of the affines (B, K, ...)."""
        if affines is None:
            return self.norms[index](x)
        scale, shift = affines[:, :, index, :, None].unbind(2)
        runs = F.layer_norm(x, x.shape[1:]).view(*affines.shape[:2], -1, x.shape[1])
        return torch.addcmul(shift, runs, scale, out=runs).view(x.shape)

    @torch.no_grad()
    def __call__(self, tokens: Tensor, affines: Tensor | None, row: int) -> Tensor:
        """Return the output (B, C) at one row of the last step. This overwrites `tokens`."""
        (count, length, width), x = tokens.shape, tokens.flatten(0, 1)
        heads, spare = self.blocks[0].heads, -length % KEY_MULTIPLE * tokens.is_cpu
        # Attention's inputs and the MLP's hidden units are never needed together.
        inner = self.blocks[0].mlp_in.out_features
        room = self._room.resize_((len(x) + spare) * max(3 * width, inner))
        room[len(x) * 3 * width :][: spare * 3 * width] = 0
        projected = room[: len(x) * 3 * width].view(len(x), -1)
        hidden = room[: len(x) * inner].view(len(x), -1)
        # An example's spare keys are whatever follows its own, which causal attention hides.
        q, k, v = room.as_strided(
            (3, count, heads, length + spare, width // heads),
            (width, length * 3 * width, width // heads, 3 * width, 1),
        )
        for i, (joined, attention_out, mlp_in, mlp_out) in enumerate(self.layers):
            projected.copy_(joined(self._norm(2 * i, x, affines), projected))
            if i == len(self.layers) - 1:
                seen = q[:, :, row : row + 1], k[:, :, : row + 1], v[:, :, : row + 1]
                mixed = F.scaled_dot_product_attention(*seen)
                x, hidden = x.view(count, length, width)[:, row].contiguous(), hidden[:count]
                affines = None if affines is None else affines[:, -1:]
            else:
                mixed = F.scaled_dot_product_attention(q[:, :, :length], k, v, is_causal=True)
            attention_out.add_to(x, mixed.transpose(1, 2).reshape(x.shape))
            units = mlp_in(self._norm(2 * i + 1, x, affines), hidden)
            mlp_out.add_to(x, torch.ops.aten.gelu_(units))
        return self._norm(-1, x, affines)
