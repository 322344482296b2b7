"""The doubly robust estimate (Jiang and Li 2016): the simulated return plus a correction.

The correction is the importance-weighted mean of the simulators' one-step value errors on held-out
steps, times the episode length. Neither the policy nor the simulators trained on those steps, so
the correction removes any gain that comes from noise which both have fitted.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from dt_cnt.algos import ensembles
from dt_cnt.evaluation.estimation.simulator import ENSEMBLE_MEAN, Simulator
from dt_cnt.runtime.seeds import generator, seeded

SAMPLES, VALUE_UPDATES = 4, 200  # next states sampled for each step; updates of the value network
# A weight is the product of the last few steps' ratios. We take the longest span that leaves an
# effective sample size of MIN_ESS in each of PERIODS equal parts of an episode.
SPANS, MIN_ESS, PERIODS = (16, 4, 2, 1), 15, 4
BLOCK = 50  # Errors are treated as correlated within blocks of this many steps of an episode.


class Rollouts(NamedTuple):
    """All steps of the simulated episodes, with one row for each step."""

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
    """The policy's value function V(s, t) in the simulators, fitted to their returns-to-go."""

    def __init__(self, rollouts: Rollouts, steps: int) -> None:
        self.steps, returns = steps, rollouts.returns_to_go
        self.mean, self.std = returns.mean(), returns.std() or 1
        x = self._inputs(rollouts.features, rollouts.times)
        self.low, self.high = x.aminmax(dim=0)
        y = torch.from_numpy((returns - self.mean) / self.std).float()

        def losses(rows: Tensor) -> Tensor:
            return (self.network(x[rows])[..., 0] - y[rows]).square()

        with seeded(torch.device("cpu"), "state values"):
            self.network = ensembles.Ensemble(1, x.shape[1], 1)
            held_out = torch.from_numpy(rollouts.episodes % 5 == 0)
            ensembles.fit(self.network, losses, held_out, VALUE_UPDATES)

    def _inputs(self, features: Tensor, times: np.ndarray) -> Tensor:
        return torch.cat([features, torch.tensor(4 * times / self.steps - 2).float()[:, None]], 1)

    @torch.no_grad()
    def __call__(self, features: Tensor, times: np.ndarray) -> np.ndarray:
        x = self._inputs(features, times).clamp(self.low, self.high)
        values = self.mean + self.std * self.network(x)[0, :, 0].numpy()
        return np.asarray(values * (times < self.steps))


def residuals(simulator: Simulator, rollouts: Rollouts, rows: np.ndarray) -> np.ndarray:
    """Return each logged step's r + V(s'), minus the simulators' expectation of it (N,)."""
    logs, stream = simulator.logs, generator("residuals")
    states, actions, changes, rewards, terminated, _ = (column[rows] for column in logs.all)
    past, times = logs.past_of(rows), logs.times[rows]
    samples = [
        simulator.step(past, states, actions, times, np.full(len(rows), ENSEMBLE_MEAN), noise)
        for noise in torch.randn(SAMPLES, len(rows), states.shape[1] + 2, generator=stream)
    ]
    reward_errors = rewards[:, 0] - samples[0].mean_rewards
    if not rollouts.times.any():  # One-step episodes have no next state.
        return np.asarray(reward_errors)
    values = StateValues(rollouts, logs.steps)

    def next_value(next_states: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        return values(logs.features_of(samples[0].past, next_states), times + 1) * ~terminated

    simulated = np.mean([next_value(sample.states, sample.terminated) for sample in samples], 0)
    known = terminated | ~np.isnan(changes[:, 0])
    real = next_value(states + np.nan_to_num(changes), terminated)
    return np.asarray(reward_errors + known * (real - simulated))


def effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (np.square(weights).sum() or 1))


def importance_weights(ratios: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Multiply each step's ratio (N,) by those of the steps just before it in its episode."""
    rows, periods = np.arange(len(ratios)), times * PERIODS // (times.max() + 1)
    starts = np.diff(times, prepend=times[0]) != 1
    earlier = rows - np.maximum.accumulate(rows * starts)
    common = [part for part in (periods == p for p in range(PERIODS)) if part.mean() > 0.05]
    for span in SPANS:
        lagged = [np.where(lag <= earlier, np.roll(ratios, lag), 1) for lag in range(span)]
        weights = np.prod(lagged, 0)
        if all(effective_size(weights[part]) >= MIN_ESS for part in common):
            break
    return np.asarray(weights)


def correction(
    errors: np.ndarray, ratios: np.ndarray, times: np.ndarray, length: float
) -> Correction:
    """Return the self-normalised weighted mean error, times the policy's episode `length`."""
    weights = importance_weights(ratios, times)
    if not weights.any():
        return Correction(0.0, np.inf, 0.0)
    weights = weights / weights.sum()
    mean, blocks = weights @ errors, (times % BLOCK == 0).cumsum()
    count = max(effective_size(np.bincount(blocks, weights)), 2)
    variance = np.square(np.bincount(blocks, weights * (errors - mean))).sum() * count / (count - 1)
    half = stdtrit(count - 1, 0.975) * np.sqrt(variance)
    return Correction(float(length * mean), float(length * half), effective_size(weights))
