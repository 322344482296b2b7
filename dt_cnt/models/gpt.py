"""A pre-norm transformer whose every LayerNorm can be conditional."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.norms import ConditionalLayerNorm
from dt_cnt.models.fast import dropout, linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "mish": F.mish,
}


def gpt_linear(inputs: int, outputs: int, bias: bool = True, fast: bool = False) -> nn.Linear:
    layer = (linear.Linear if fast else nn.Linear)(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


@dataclass(frozen=True)
class Layout:
    width: int
    layers: int
    heads: int
    hidden: int  # of each block's MLP
    dropout: float
    causal: bool = True
    activation: Callable[[Tensor], Tensor] = F.gelu
    fast: bool = True


Rows = slice | Tensor


@dataclass
class KVCache:
    """The keys and values of a whole pass. Later passes then take only the tokens at `places`."""

    places: Tensor = field(init=False)
    tokens: Tensor = field(init=False)  # those at the places, for whoever calls again
    kept: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def recall(self, block: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Rows]:
        """Return all keys and values (B, H, T, D), and the places of those that were given."""
        if block not in self.kept:
            self.kept[block] = k, v
            return k, v, slice(None)
        keys, values = self.kept[block]
        return keys.index_copy(2, self.places, k), values.index_copy(2, self.places, v), self.places


class Block(nn.Module):
    def __init__(self, layout: Layout, embedding_size: int) -> None:
        super().__init__()
        width, self.heads, self.dropout = layout.width, layout.heads, layout.dropout
        self.causal, self.activation = layout.causal, layout.activation
        self.drop = dropout.dropout if layout.fast else F.dropout
        self.attend: Callable[..., Tensor] = (
            dropout.attend if layout.fast else F.scaled_dot_product_attention
        )
        layer = partial(gpt_linear, fast=layout.fast)
        self.attention_norm = ConditionalLayerNorm(width, embedding_size)
        self.query = layer(width, width)
        self.key_value = layer(width, 2 * width)
        self.attention_out = layer(width, width)
        self.mlp_norm = ConditionalLayerNorm(width, embedding_size)
        self.mlp_in = layer(width, layout.hidden)
        self.mlp_out = layer(layout.hidden, width)

    def attention(self, x: Tensor, rows: Rows | None, memory: KVCache | None) -> Tensor:
        k, v = self.key_value(x).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        given: Rows = slice(None)
        if memory is not None:
            k, v, given = memory.recall(self, k, v)
        if rows is not None:
            x = x[:, rows]
        visible = None
        if self.causal and x.shape[1] < k.shape[2]:
            places = torch.arange(k.shape[2], device=x.device)
            visible = places <= places[given][slice(None) if rows is None else rows, None]  # (R, T)
        q = self.query(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, H, R, C/H)
        rate = self.dropout if self.training else 0.0
        mixed = self.attend(q, k, v, visible, rate, is_causal=self.causal and visible is None)
        return self.attention_out(mixed.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        return self.mlp_out(self.activation(self.mlp_in(x)))

    def forward(
        self,
        x: Tensor,
        e: Tensor | None,
        rows: Rows | None = None,
        rows_e: Tensor | None = None,
        memory: KVCache | None = None,
    ) -> Tensor:
        """Transform tokens x (B, T, C). With `rows`, compute only those outputs."""
        change = self.attention(self.attention_norm(x, e), rows, memory)
        if rows is not None:
            x, e = x[:, rows], rows_e
        x = x + self.drop(change, self.dropout, self.training)
        return x + self.drop(self.mlp(self.mlp_norm(x, e)), self.dropout, self.training)


class Transformer(nn.Module):
    def __init__(self, layout: Layout, embedding_size: int) -> None:
        super().__init__()
        self.dropout = layout.dropout
        self.blocks = nn.ModuleList(Block(layout, embedding_size) for _ in range(layout.layers))
        self.norm = ConditionalLayerNorm(layout.width, embedding_size)

    def forward(
        self,
        x: Tensor,
        e: Tensor | None,
        rows: Rows,
        rows_e: Tensor | None,
        memory: KVCache | None = None,
    ) -> Tensor:
        """Return the outputs (B, R, C) at `rows`, the only ones that the last block computes.

        e and rows_e condition all tokens and those rows, as `ConditionalLayerNorm` takes them.
        """
        x = F.dropout(x, self.dropout, self.training)
        *early, last = self.blocks
        for block in early:
            x = block(x, e, memory=memory)
        return self.norm(last(x, e, rows, rows_e, memory), rows_e)
