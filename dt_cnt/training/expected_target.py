"""The Decision Transformer's default target return on logs.

The best logged return often comes from luck or an easy start, and a policy that is conditioned on
it gambles. So we replace each episode's return by what its first state predicts plus its summed
advantages. The target is a high quantile of that, as a linear function of the first state.
"""

from typing import Any

import torch
from torch import Tensor

from dt_cnt.algos import ensembles, lookback
from dt_cnt.algos.fqi import MAX_CANDIDATES
from dt_cnt.algos.history import HistoryFeatures
from dt_cnt.data import units
from dt_cnt.data.spaces import Spaces, leaves
from dt_cnt.data.step_table import StepTable, StepWindows
from dt_cnt.data.store import Store
from dt_cnt.models import linear_prior
from dt_cnt.runtime.seeds import seeded

MIN_EPISODES, MAX_STEPS = 200, 100_000  # Fewer episodes cannot separate luck from skill.
QUANTILE, UPDATES, ENSEMBLE_SIZE = 0.95, 400, 3


def _advantages(table: StepTable, features: Tensor, returns_to_go: Tensor) -> Tensor:
    """Return Q(s, a) - V(s) (N,) of the behaviour policy, by regression on the returns-to-go."""
    mean, std = units.moments(table.actions)
    actions = (table.actions - mean) / std
    # Half of the networks get zeros for the action and learn V. The others learn Q.
    x = torch.stack([torch.cat([features, actions * on], 1) for on in (0, 1)], 1)
    y = (returns_to_go - returns_to_go.mean()) / returns_to_go.std().clamp(min=1e-30)
    model = ensembles.Ensemble(2 * ENSEMBLE_SIZE, x.shape[-1], 1, 32)

    def values(rows: Tensor) -> Tensor:
        return model(x[rows].transpose(0, 1).repeat_interleave(ENSEMBLE_SIZE, 0))[..., 0]

    held_out = ensembles.holdout_mask(table.times, 5)
    ensembles.fit(model, lambda rows: (values(rows) - y[rows]).square(), held_out, UPDATES)
    with torch.no_grad():
        v, q = values(torch.arange(len(x))).unflatten(0, (2, ENSEMBLE_SIZE)).mean(1)
    return (q - v) * returns_to_go.std()


def _upper_quantile(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the intercept and slopes of a quantile regression, by reweighted least squares."""
    x, weights = torch.cat([torch.ones_like(x[:, :1]), x], 1), torch.ones_like(y)
    ridge, floor = 1e-9 * torch.eye(x.shape[1]), 1e-3 * y.std() + 1e-30
    for _ in range(50):
        weighted = x.T * weights / weights.sum()
        fitted = torch.linalg.solve(weighted @ x + ridge, weighted @ y)
        errors = y - x @ fitted
        weights = torch.where(errors > 0, QUANTILE, 1 - QUANTILE) / errors.abs().clamp(min=floor)
    return fitted[0], fitted[1:]


def expected_target(store: Store, spaces: Spaces) -> dict[str, Any]:
    """Return `default_target`, for an average first state, and its linear `start_shift`."""
    images = any(part.kind == "image" for _, part in leaves(spaces.observation.nest))
    if images or len(store) < MIN_EPISODES or spaces.action.size > MAX_CANDIDATES:
        return {}
    episodes = range(0, len(store), -(-store.steps // MAX_STEPS))
    steps = StepWindows(store, episodes, 1, spaces=spaces)
    table, reads = steps.table(), lookback.needed(store)._replace(time=True)
    history = HistoryFeatures(reads, table.states.shape[1], table.actions.shape[1])
    features = history.table(table.states, table.actions, table.times, fit=True)
    with seeded(torch.device("cpu"), "expected target"):
        advantages = _advantages(table, features, steps.returns[:-1]).double()
    first = table.times == 0
    advantage_sums = torch.bincount(first.cumsum(0) - 1, advantages)
    starts, returns = table.states[first].double(), steps.returns[:-1][first].double()
    mean, std = units.moments(starts)
    x, y = (starts - mean) / std, (returns - returns.mean())[:, None]
    slopes = linear_prior.fit(x, y, torch.ones(x.shape[1]))[0][:, 0]
    significant = slopes.abs() > 3 * y.std() / len(y) ** 0.5  # three standard errors
    expected = returns.mean() + x @ (slopes * significant) + advantage_sums - advantage_sums.mean()
    target, slopes = _upper_quantile(x * significant, expected)
    adjusted = returns - x @ slopes  # each episode's return, adjusted to an average first state
    # The policy can be conditioned only on returns that occur, so take the nearest one. Where
    # rewards are rare, that would be the worst, so the returns below the mean are left out.
    good = adjusted[adjusted >= adjusted.mean().minimum(adjusted.max())]
    weights = slopes / std
    return {
        "default_target": good[(good - target).abs().argmin()].item(),
        "start_shift": (-(weights @ mean).item(), *weights.tolist()) if weights.any() else (),
    }
