"""A GPT in the style of minGPT, whose LayerNorms can be conditioned on a CNT hint.

This is the project's one transformer. The Decision Transformer (algos/dt.py) and the Vision
Transformer (vision/networks.py) each make their own tokens, and pass them through it.

Its main difference from minGPT is that every LayerNorm also takes `e`, the hint's embedding, which
changes the norm's scale and shift (cnt/norms.py). Without CNT, `e` is None and the norms are plain.

The `speedups` argument only saves work (gpt_speedups.py), so a first reading can ignore it.

Shapes: B is the batch size, T the number of tokens, C the width and H the number of heads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.norms import ConditionalLayerNorm
from dt_cnt.models.fast import dropout as fast_dropout
from dt_cnt.models.fast import linear as fast_linear
from dt_cnt.models.gpt_speedups import NO_SPEEDUPS, Speedups

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "mish": F.mish,
}


@dataclass(frozen=True)
class GPTConfig:
    width: int
    layers: int
    heads: int
    hidden: int  # the width of each block's MLP
    dropout: float
    causal: bool = True  # a token attends only to itself and to earlier tokens
    activation: Callable[[Tensor], Tensor] = F.gelu
    fast: bool = True  # use the CPU versions of linear layers and dropout in models/fast


def gpt_linear(inputs: int, outputs: int, bias: bool = True, fast: bool = False) -> nn.Linear:
    """Return a linear layer with GPT's initialisation."""
    layer = (fast_linear.Linear if fast else nn.Linear)(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    """Self-attention and an MLP, each with a LayerNorm before it and a residual path around it."""

    def __init__(self, config: GPTConfig, embedding_size: int) -> None:
        super().__init__()
        self.config, width = config, config.width
        linear = partial(gpt_linear, fast=config.fast)
        self.attention_norm = ConditionalLayerNorm(width, embedding_size)
        self.query = linear(width, width)
        self.key_value = linear(width, 2 * width)
        self.attention_out = linear(width, width)
        self.mlp_norm = ConditionalLayerNorm(width, embedding_size)
        self.mlp_in = linear(width, config.hidden)
        self.mlp_out = linear(config.hidden, width)
        self.dropout = fast_dropout.dropout if config.fast else F.dropout
        self.attend: Callable[..., Tensor] = (
            fast_dropout.attend if config.fast else F.scaled_dot_product_attention
        )

    def forward(self, x: Tensor, e: Tensor | None, speedups: Speedups = NO_SPEEDUPS) -> Tensor:
        attended = self.attention(self.attention_norm(x, e), speedups)
        x, e = speedups.keep_needed(x, e)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x, e))

    def attention(self, x: Tensor, speedups: Speedups) -> Tensor:
        heads, causal = self.config.heads, self.config.causal
        k, v = self.key_value(x).unflatten(-1, (2, heads, -1)).permute(2, 0, 3, 1, 4)
        x, k, v, mask = speedups.attention_inputs(self, x, k, v, causal)
        q = self.query(x).unflatten(-1, (heads, -1)).transpose(1, 2)  # q, k, v: (B, H, T, C / H)
        rate = self.config.dropout if self.training else 0.0
        # softmax(q k^T / sqrt(C / H)) v, with dropout on the attention weights
        y = self.attend(q, k, v, mask, rate, is_causal=causal and mask is None)
        y = self.attention_out(y.transpose(1, 2).flatten(2))  # (B, T, C)
        return self.dropout(y, self.config.dropout, self.training)

    def mlp(self, x: Tensor) -> Tensor:
        y = self.mlp_out(self.config.activation(self.mlp_in(x)))
        return self.dropout(y, self.config.dropout, self.training)


class GPT(nn.Module):
    """A stack of blocks and a final LayerNorm. An `embedding_size` of 0 means no CNT."""

    def __init__(self, config: GPTConfig, embedding_size: int) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(Block(config, embedding_size) for _ in range(config.layers))
        self.norm = ConditionalLayerNorm(config.width, embedding_size)

    def forward(self, x: Tensor, e: Tensor | None, speedups: Speedups = NO_SPEEDUPS) -> Tensor:
        """Transform tokens x (B, T, C), given hint embeddings e: (B, E), or (B, steps, E)."""
        x = F.dropout(x, self.config.dropout, self.training)
        *earlier_blocks, last_block = self.blocks
        for block in earlier_blocks:
            x = block(x, e, speedups.keeping_every_token())
        x = last_block(x, e, speedups)
        return self.norm(x, speedups.needed_embedding(e))
