"""A recurrent policy in place of the transformer.

dt-cnt train-atari --game Breakout --model examples.recurrent:Recurrent --cnt
"""

from typing import Any

import torch
from torch import Tensor, nn


class Recurrent(nn.Module):
    def __init__(self, spec: Any, hidden: int = 64) -> None:
        super().__init__()
        width = spec.model.width
        self.encoder = spec.encoder()  # the built-in encoder for the task's observations
        self.returns = nn.Linear(1, width)
        self.actions = nn.Embedding(spec.num_actions, width)
        self.gru = nn.GRU(width, hidden, batch_first=True)
        self.norm = nn.LayerNorm(hidden)  # --cnt makes this conditional
        self.head = nn.Linear(hidden, spec.num_outputs)

    def forward(
        self, returns_to_go: Tensor, states: Tensor, actions: Tensor, first_step: Tensor
    ) -> Tensor:
        """Return logits (B, K, actions). Step k may see the actions before it, and no others."""
        earlier = nn.functional.pad(self.actions(actions[:, :-1]), (0, 0, 1, 0))
        wanted = self.returns(torch.asinh(returns_to_go).unsqueeze(-1) / 4)
        memory, _ = self.gru(self.encoder(states) + wanted + earlier)
        return self.head(self.norm(memory))
