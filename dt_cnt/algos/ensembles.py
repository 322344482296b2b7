"""Small networks that learn side by side from a table, and a quick way to fit them."""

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

BATCH, RATE, DECAY, CHECKS, CHECKED_ROWS = 128, 2e-2, 0.02, 10, 4000
SPARSITY = 0.2  # the weight of `input_norm`, times the square root of the number of rows
RowLosses = Callable[[Tensor], Tensor]  # the numbers (B,) of rows to their losses (count, B)


class Ensemble(nn.Module):
    """MLPs with a linear path beside them, from (N, inputs) or (count, N, inputs)."""

    def __init__(self, count: int, inputs: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.count, self.first = count, Linears(count, inputs, width)
        self.second, self.head = Linears(count, width, width), Linears(count, width, outputs)
        self.direct = nn.Parameter(torch.zeros(count, inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(self.count, -1, -1)
        hidden = F.silu(self.first(x))
        return torch.baddbmm(self.head(hidden + F.silu(self.second(hidden))), x, self.direct)

    def input_norm(self) -> Tensor:
        """Return the group lasso's penalty (count,), which switches off inputs that say nothing."""
        squares = self.first.weight.square().sum(-1) + self.direct.square().sum(-1)
        return (squares + 1e-8).sqrt().sum(-1)


class _Fit(Trainer):
    def __init__(self, model: Ensemble, losses: RowLosses, rows: Tensor, updates: int) -> None:
        self.model: Ensemble = model
        self.row_losses, self.rows, self.updates = losses, rows, updates
        self.device, self.sparsity = torch.device("cpu"), SPARSITY / math.sqrt(len(rows))
        adam = torch.optim.AdamW(
            model.parameters(), RATE, (0.9, 0.99), weight_decay=DECAY, fused=True
        )
        self.optimisers = {"model": adam}

    def rate(self, update: int, phase: str) -> float:
        return RATE * math.cos(math.pi / 2 * update / self.updates) ** 2

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        losses = self.row_losses(self.rows[torch.randint(len(self.rows), (BATCH,))]).mean(1)
        yield {"loss": (losses + self.sparsity * self.model.input_norm()).sum()}

    def validate(self) -> dict[str, float]:
        return {}

    def card(self, update: int) -> dict[str, Any]:
        return {}


def evenly(rows: Tensor, most: int) -> Tensor:
    return rows[:: max(-(-len(rows) // most), 1)]


def fit(model: Ensemble, losses: RowLosses, held: Tensor, updates: int) -> None:
    """Train on the rows that `held` (N,) does not mark. Each member ends at its best on those."""
    checked = evenly(held.nonzero()[:, 0], CHECKED_ROWS)
    task = _Fit(model, losses, (~held).nonzero()[:, 0], updates)
    loop = Loop(task, Run("unsaved"), TrainSettings(batch_size=BATCH), aside=True)
    best, kept = (
        torch.full((model.count,), math.inf),
        [x.detach().clone() for x in model.parameters()],
    )
    for _ in range(CHECKS):
        with torch.enable_grad():
            for _ in range(updates // CHECKS):
                loop.update()
        with torch.no_grad():
            found = losses(checked).mean(1) if len(checked) else -best.new_tensor(loop.state.update)
            better, best = found < best, best.minimum(found)
            for old, new in zip(kept, model.parameters(), strict=True):
                old[better] = new[better]
    with torch.no_grad():
        for old, new in zip(kept, model.parameters(), strict=True):
            new.copy_(old)


def some_episodes(times: Tensor, one_in: int, piece: int = 50) -> Tensor:
    """Mark the rows of one episode in so many. A long episode counts as several pieces."""
    return (times % piece == 0).cumsum(0) % one_in == 0
