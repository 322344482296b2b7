"""Conditional normalisation: out = norm(x) (gamma + W_s e) + beta + W_b e."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Modulation(nn.Module):
    """W_s and W_b: the one mechanism behind every conditional layer.

    Both start at zero, and use no random numbers, so a conditional network starts out equal to the
    plain one built from the same seed.
    """

    def __init__(self, embedding_size: int, channels: int, shift: bool = True) -> None:
        super().__init__()
        self.shift = shift
        self.weight = nn.Parameter(torch.zeros((1 + shift) * channels, embedding_size))

    def forward(
        self, e: Tensor, gamma: Tensor | None, beta: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the scale and shift (..., C) for embeddings e (..., E)."""
        change = F.linear(e, self.weight)
        scale, shift = change.chunk(2, dim=-1) if self.shift else (change, None)
        if shift is not None and beta is not None:
            shift = shift + beta
        return scale + (1 if gamma is None else gamma), shift


def xavier_init(model: nn.Module) -> None:
    """Start every W_s and W_b in `model` from Xavier's distribution instead of zero."""
    for module in model.modules():
        if isinstance(module, Modulation):
            nn.init.xavier_uniform_(module.weight)


class ConditionalLayerNorm(nn.Module):
    """LayerNorm over the last axis. With `embedding_size` 0 it is an ordinary one."""

    def __init__(self, width: int, embedding_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.modulation = Modulation(embedding_size, width) if embedding_size else None

    def forward(self, x: Tensor, e: Tensor | None = None) -> Tensor:
        """Normalise tokens x (B, T, C).

        e is (B, E), one embedding an example, or (B, G, E), one for each run of T / G tokens.
        """
        if self.modulation is None:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias)
        if e is None:
            raise ValueError("a conditional layer needs an embedding")
        e = e.reshape(len(x), -1, 1, e.shape[-1])
        scale, shift = self.modulation(e, self.weight, self.bias)  # (B, G, 1, C)
        runs = F.layer_norm(x, self.weight.shape).reshape(len(x), e.shape[1], -1, x.shape[-1])
        return torch.addcmul(shift, runs, scale).reshape(x.shape)
