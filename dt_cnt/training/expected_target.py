"""A Decision Transformer's default target for logs: a high return that decisions explain.

The best logged return is often luck, or an easy start. Asked for it, the policy gambles. So each
episode is credited only with the advantages of its actions, and the target follows its start.
"""

from typing import Any

import torch
from torch import Tensor

from dt_cnt.algos import ensembles, lookback
from dt_cnt.algos.fqi import MAX_CANDIDATES
from dt_cnt.algos.history import HistoryFeatures
from dt_cnt.data import units
from dt_cnt.data.spaces import Spaces, leaves
from dt_cnt.data.step_table import Steps, StepTable
from dt_cnt.data.store import Store
from dt_cnt.models import linear_prior
from dt_cnt.runtime.seeds import seeded

MIN_EPISODES, MAX_STEPS = 200, 100_000  # fewer episodes cannot tell luck from skill
QUANTILE, UPDATES, MEMBERS = 0.95, 400, 3


def _advantages(table: StepTable, features: Tensor, returns_to_go: Tensor) -> Tensor:
    """Return how much more was to be expected after each step's action than before it."""
    mean, std = units.moments(table.actions)
    actions = (table.actions - mean) / std
    # Half of the members do not see the action.
    x = torch.stack([torch.cat([features, actions * seen], 1) for seen in (0, 1)], 1)
    y = (returns_to_go - returns_to_go.mean()) / returns_to_go.std().clamp(min=1e-30)
    model = ensembles.Ensemble(2 * MEMBERS, x.shape[-1], 1, 32)

    def values(rows: Tensor) -> Tensor:
        return model(x[rows].transpose(0, 1).repeat_interleave(MEMBERS, 0))[..., 0]

    held = ensembles.some_episodes(table.times, 5)
    ensembles.fit(model, lambda rows: (values(rows) - y[rows]).square(), held, UPDATES)
    with torch.no_grad():
        before, after = values(torch.arange(len(x))).unflatten(0, (2, MEMBERS)).mean(1)
    return (after - before) * returns_to_go.std()


def _upper_quantile(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the intercept and slopes of a quantile regression, by reweighted least squares."""
    x, weights = torch.cat([torch.ones_like(x[:, :1]), x], 1), torch.ones_like(y)
    ridge, least = 1e-9 * torch.eye(x.shape[1]), 1e-3 * y.std() + 1e-30
    for _ in range(50):
        weighted = x.T * weights / weights.sum()
        fitted = torch.linalg.solve(weighted @ x + ridge, weighted @ y)
        errors = y - x @ fitted
        weights = torch.where(errors > 0, QUANTILE, 1 - QUANTILE) / errors.abs().clamp(min=least)
    return fitted[0], fitted[1:]


def expected_target(store: Store, spaces: Spaces) -> dict[str, Any]:
    """Return the card's `default_target`, for an average start, and its `start_shift`."""
    images = any(part.kind == "image" for _, part in leaves(spaces.observation.nest))
    if images or len(store) < MIN_EPISODES or spaces.action.size > MAX_CANDIDATES:
        return {}
    steps = Steps(store, range(0, len(store), -(-store.steps // MAX_STEPS)), 1, spaces=spaces)
    table, reads = steps.table(), lookback.needed(store)._replace(time=True)
    history = HistoryFeatures(reads, table.states.shape[1], table.actions.shape[1])
    features = history.table(table.states, table.actions, table.times, fit=True)
    with seeded(torch.device("cpu"), "expected target"):
        advantages = _advantages(table, features, steps.returns[:-1]).double()
    first = table.times == 0
    skills = torch.bincount(first.cumsum(0) - 1, advantages)
    starts, returns = table.states[first].double(), steps.returns[:-1][first].double()
    mean, std = units.moments(starts)
    x, y = (starts - mean) / std, (returns - returns.mean())[:, None]
    slopes = linear_prior.fit(x, y, torch.ones(x.shape[1]))[0][:, 0]
    matters = slopes.abs() > 3 * y.std() / len(y) ** 0.5  # or it is chance
    expected = returns.mean() + x @ (slopes * matters) + skills - skills.mean()
    target, slopes = _upper_quantile(x * matters, expected)
    reached = returns - x @ slopes  # by each episode, had its start been average
    weights = slopes / std
    return {
        "default_target": reached[(reached - target).abs().argmin()].item(),
        "start_shift": (-(weights @ mean).item(), *weights.tolist()) if weights.any() else (),
    }
