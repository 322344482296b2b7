"""Ensembles of small MLPs, and a short training loop that fits one to a table of steps."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.engine.loop import Loop
from dt_cnt.engine.trainer import Trainer
from dt_cnt.models.critics import Linears
from dt_cnt.runs import Run
from dt_cnt.settings.common import TrainSettings

BATCH, LEARNING_RATE, WEIGHT_DECAY = 128, 2e-2, 0.02
VALIDATIONS, VALIDATION_ROWS = 10, 4000  # held-out evaluations in one fit; the most rows in each
SPARSITY = 0.2  # The group lasso's weight is this divided by the square root of the row count.
RowLosses = Callable[[Tensor], Tensor]  # maps row indices (B,) to each network's losses (count, B)


class Ensemble(nn.Module):
    """MLPs with a linear skip connection. They map (N, inputs) to (count, N, outputs)."""

    def __init__(self, count: int, inputs: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.count, self.first = count, Linears(count, inputs, width)
        self.second, self.head = Linears(count, width, width), Linears(count, width, outputs)
        self.direct = nn.Parameter(torch.zeros(count, inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(self.count, -1, -1)  # Each network may also be given its own inputs.
        hidden = F.silu(self.first(x))
        return torch.baddbmm(self.head(hidden + F.silu(self.second(hidden))), x, self.direct)

    def input_norm(self) -> Tensor:
        """Return the group lasso penalty (count,), which zeroes the weights of useless inputs."""
        squares = self.first.weight.square().sum(-1) + self.direct.square().sum(-1)
        return (squares + 1e-8).sqrt().sum(-1)


class _Fit(Trainer):
    def __init__(self, model: Ensemble, losses: RowLosses, rows: Tensor, updates: int) -> None:
        self.model: Ensemble = model
        self.row_losses, self.rows, self.updates = losses, rows, updates
        self.device, self.sparsity = torch.device("cpu"), SPARSITY / math.sqrt(len(rows))
        adam = torch.optim.AdamW(
            model.parameters(), LEARNING_RATE, (0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
        )
        self.optimisers = {"model": adam}

    def rate(self, update: int, phase: str) -> float:
        return LEARNING_RATE * math.cos(math.pi / 2 * update / self.updates) ** 2

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        losses = self.row_losses(self.rows[torch.randint(len(self.rows), (BATCH,))]).mean(1)
        yield {"loss": (losses + self.sparsity * self.model.input_norm()).sum()}

    def validate(self) -> dict[str, float]:
        return {}

    def card(self, update: int) -> dict[str, Any]:
        return {}


def subsample(rows: Tensor, limit: int) -> Tensor:
    return rows[:: max(math.ceil(len(rows) / limit), 1)]


@torch.no_grad()
def fit(model: Ensemble, losses: RowLosses, held_out: Tensor, updates: int) -> None:
    """Train on the rows outside the mask `held_out` (N,). Each network keeps its best weights."""
    validation = subsample(held_out.nonzero()[:, 0], VALIDATION_ROWS)
    trainer = _Fit(model, losses, (~held_out).nonzero()[:, 0], updates)
    loop = Loop(trainer, Run("unsaved"), TrainSettings(batch_size=BATCH), auxiliary=True)
    best_loss = torch.full((model.count,), math.inf)
    best_weights = [weight.clone() for weight in model.parameters()]
    for index in range(VALIDATIONS):
        with torch.enable_grad():
            for _ in range(updates // VALIDATIONS):
                loop.update()
        # Without held-out rows, the latest weights always count as the best.
        loss = losses(validation).mean(1) if len(validation) else -best_loss.new_tensor(index)
        improved, best_loss = loss < best_loss, best_loss.minimum(loss)
        for best, weight in zip(best_weights, model.parameters(), strict=True):
            best[improved] = weight[improved]
    for best, weight in zip(best_weights, model.parameters(), strict=True):
        weight.copy_(best)


def holdout_mask(times: Tensor, one_in: int, segment: int = 50) -> Tensor:
    """Mark the rows (N,) of every `one_in`-th episode. Long episodes are split into segments."""
    return (times % segment == 0).cumsum(0) % one_in == 0
