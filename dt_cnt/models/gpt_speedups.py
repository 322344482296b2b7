"""Two ways for the GPT to skip work. Neither changes a result.

Pruning: the caller reads only some of the outputs, such as those of the state tokens. The last
block then needs every token's key and value, but the queries and the MLP of those tokens alone.

A KV cache: denoising an action runs the GPT several times, and only the newest step's hint changes.
After the first pass, only that step's tokens are computed again.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

Positions = slice | Tensor
EVERY_TOKEN = slice(None)


@dataclass
class KVCache:
    """Each block's keys and values from a pass over all tokens."""

    positions: Tensor = field(init=False)  # of the tokens that later passes compute again
    tokens: Tensor = field(init=False)  # the inputs at those positions
    by_block: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def update(self, block: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Positions]:
        """Return all keys and values (B, H, T, C / H), and the positions of the given ones."""
        if block not in self.by_block:
            self.by_block[block] = k, v
            return k, v, EVERY_TOKEN
        keys, values = self.by_block[block]
        at = self.positions
        return keys.index_copy(2, at, k), values.index_copy(2, at, v), at


class Speedups(NamedTuple):
    needed: Positions | None = None  # the tokens whose outputs the caller reads; None for all
    needed_e: Tensor | None = None  # their hint embeddings, where those are not all of e
    cache: KVCache | None = None

    def keeping_every_token(self) -> "Speedups":
        return Speedups(cache=self.cache)

    def needed_embedding(self, e: Tensor | None) -> Tensor | None:
        return e if self.needed_e is None else self.needed_e

    def keep_needed(self, x: Tensor, e: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return x if self.needed is None else x[:, self.needed], self.needed_embedding(e)

    def attention_inputs(
        self, block: nn.Module, x: Tensor, k: Tensor, v: Tensor, causal: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the tokens that make queries, all keys and values, and a causal mask for them.

        The mask is None where every token makes a query, since attention then has its own.
        """
        given: Positions = EVERY_TOKEN
        if self.cache is not None:
            k, v, given = self.cache.update(block, k, v)
        queries = x if self.needed is None else x[:, self.needed]
        if not causal or queries.shape[1] == k.shape[2]:
            return queries, k, v, None
        key_positions = torch.arange(k.shape[2], device=x.device)
        query_positions = key_positions[given][EVERY_TOKEN if self.needed is None else self.needed]
        return queries, k, v, key_positions <= query_positions[:, None]


NO_SPEEDUPS = Speedups()
