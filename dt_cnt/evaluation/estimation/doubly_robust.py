"""A second estimate, of another kind: the simulators' own, corrected by real held-out steps.

This is the doubly robust estimator (Jiang and Li 2016). The correction is the sum over an episode
of what the real steps were worth beyond the simulated ones, weighted towards the policy's actions.
Neither the policy nor the simulators learned from those steps, so noise that both fitted cancels.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from dt_cnt.algos import ensembles
from dt_cnt.evaluation.estimation.simulator import MEMBERS, Simulator
from dt_cnt.runtime.seeds import generator, seeded

DRAWS, VALUE_UPDATES = 4, 200
SPANS = 16, 4, 2, 1  # steps whose importance ratios are multiplied: the most that leaves enough
ENOUGH, PERIODS = 15, 4  # effective steps, in each such part of an episode
BLOCK = 50  # steps of an episode whose errors may go together


class Rollouts(NamedTuple):
    """The steps of simulated episodes."""

    features: Tensor  # (N, F)
    states: np.ndarray
    actions: np.ndarray
    times: np.ndarray
    returns_to_go: np.ndarray
    episodes: np.ndarray


class Correction(NamedTuple):
    value: float
    half_width: float  # of its 95% interval
    effective_steps: float


class StateValues:
    """What the policy earns from a state on, in the simulators. Its errors add no bias."""

    def __init__(self, rollouts: Rollouts, steps: int) -> None:
        self.steps, returns = steps, rollouts.returns_to_go
        self.mean, self.std = returns.mean(), returns.std() or 1
        x = self._inputs(rollouts.features, rollouts.times)
        self.low, self.high = x.aminmax(dim=0)
        y = torch.from_numpy((returns - self.mean) / self.std).float()
        with seeded(torch.device("cpu"), "state values"):
            self.network = ensembles.Ensemble(1, x.shape[1], 1)
            held = torch.from_numpy(rollouts.episodes % 5 == 0)
            ensembles.fit(
                self.network,
                lambda rows: (self.network(x[rows])[..., 0] - y[rows]).square(),
                held,
                VALUE_UPDATES,
            )

    def _inputs(self, features: Tensor, times: np.ndarray) -> Tensor:
        return torch.cat([features, torch.tensor(4 * times / self.steps - 2).float()[:, None]], 1)

    @torch.no_grad()
    def __call__(self, features: Tensor, times: np.ndarray) -> np.ndarray:
        x = self._inputs(features, times).clamp(self.low, self.high)
        values = self.mean + self.std * self.network(x)[0, :, 0].numpy()
        return np.asarray(values * (times < self.steps))


def residuals(simulator: Simulator, rollouts: Rollouts, rows: np.ndarray) -> np.ndarray:
    """Return by how much each logged step's reward and next state beat the simulators'."""
    logs, stream = simulator.logs, generator("residuals")
    states, actions, changes, rewards, ended, _ = (column[rows] for column in logs.all)
    past, times = logs.past_of(rows), logs.times[rows]
    draws = [
        simulator.step(past, states, actions, times, np.full(len(rows), MEMBERS), chance)
        for chance in torch.randn(DRAWS, len(rows), states.shape[1] + 2, generator=stream)
    ]
    found = rewards[:, 0] - draws[0].mean_rewards
    if not rollouts.times.any():
        return np.asarray(found)
    values = StateValues(rollouts, logs.steps)

    def worth(next_states: np.ndarray, over: np.ndarray) -> np.ndarray:
        return values(logs.read(draws[0].past, next_states), times + 1) * ~over

    simulated = np.mean([worth(draw.states, draw.ended) for draw in draws], 0)
    known = ended | ~np.isnan(changes[:, 0])
    return np.asarray(found + known * (worth(states + np.nan_to_num(changes), ended) - simulated))


def effective(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (np.square(weights).sum() or 1))


def importance_weights(ratios: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Multiply each step's ratio by those just before it. The rows are runs of steps."""
    rows, periods = np.arange(len(ratios)), times * PERIODS // (times.max() + 1)
    starts = np.diff(times, prepend=times[0]) != 1
    earlier = rows - np.maximum.accumulate(rows * starts)
    usual = [part for part in (periods == p for p in range(PERIODS)) if part.mean() > 0.05]
    for span in SPANS:
        weights = np.prod(
            [np.where(lag <= earlier, np.roll(ratios, lag), 1) for lag in range(span)], 0
        )
        if all(effective(weights[part]) >= ENOUGH for part in usual):
            break
    return np.asarray(weights)


def correction(
    errors: np.ndarray, ratios: np.ndarray, times: np.ndarray, length: float
) -> Correction:
    """Return the weighted mean of the errors, times the `length` of the policy's episodes."""
    weights = importance_weights(ratios, times)
    if not weights.any():
        return Correction(0.0, np.inf, 0.0)
    weights = weights / weights.sum()
    mean, blocks = weights @ errors, (times % BLOCK == 0).cumsum()
    count = max(effective(np.bincount(blocks, weights)), 2)
    variance = np.square(np.bincount(blocks, weights * (errors - mean))).sum() * count / (count - 1)
    half = stdtrit(count - 1, 0.975) * np.sqrt(variance)
    return Correction(float(length * mean), float(length * half), effective(weights))
