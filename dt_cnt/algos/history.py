"""An episode's past as a few numbers: recent steps, running totals, its start and the time.

They are fixed functions of the observations and actions, so a table of them is made once for all
logged steps. A policy, a model of the logged policy and a simulator all read the same.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dt_cnt.data import units
from dt_cnt.models.encoders import Standardise

Past = dict[str, Tensor]  # each is (N, ...), and all zeros before an episode's first step
LAST_STEPS = 4  # over which the nearness of the end decays


class Lookback(NamedTuple):
    """What is read beside the newest observation."""

    past_actions: int = 0
    past_observations: int = 0
    totals: bool = False  # of the episode's observations and actions so far
    products: bool = False  # totals of each observed value times each action
    first_observation: bool = False
    time: bool = False

    def size(self, observed: int, actions: int) -> int:
        """Return the number of features, given the sizes of an observation and an action."""
        return (
            observed * (1 + self.past_observations + self.totals + self.first_observation)
            + actions * (self.past_actions + self.totals + self.products * observed)
            + bool(self.past_actions)
            + 3 * self.time
        )

    def __str__(self) -> str:
        counts = {"action": self.past_actions, "observation": self.past_observations}
        words = [f"the last {n} {x}s" if n > 1 else f"the last {x}" for x, n in counts.items() if n]
        words += ["running totals"] * (self.totals or self.products)
        words += ["the first observation"] * self.first_observation + ["the time"] * self.time
        return ", ".join(words) or "nothing"


def _running_totals(rows: Tensor, times: Tensor) -> Tensor:
    """Return the sum of each row's earlier ones in its episode."""
    before = rows.double().cumsum(0) - rows
    return (before - before[torch.arange(len(rows)) - times]).float()


class HistoryFeatures(nn.Module):
    """From a `Past` and the newest observation, both flat, to standardised features (N, size)."""

    action_mean: Tensor
    horizon: Tensor  # steps of the longest episode

    def __init__(self, lookback: Lookback, observed: int, actions: int) -> None:
        super().__init__()
        self.lookback, self.size = lookback, lookback.size(observed, actions)
        self.observation = Standardise((observed,), None)
        self.output = Standardise((self.size,), None)
        self.register_buffer("action_mean", torch.zeros(actions))
        self.register_buffer("horizon", torch.ones(()))

    def table(self, states: Tensor, actions: Tensor, times: Tensor, fit: bool = False) -> Tensor:
        """Return the features of whole episodes, row after row. `times` counts each one's steps.

        With `fit`, first take the scales from them.
        """
        if fit:
            self.observation = Standardise((), units.moments(states))
            self.action_mean, self.horizon = actions.mean(0), times.max().float() + 1
        raw = self._unscaled(self.pasts(states, actions, times), states)
        if fit:
            self.output = Standardise((), units.moments(raw))
        return self.output(raw)

    def _records(self, states: Tensor, actions: Tensor) -> tuple[Past, Past]:
        """Return what a step adds to the recent steps, and what it adds to the totals."""
        s, state, action = self.lookback, self.observation(states), actions - self.action_mean
        recent = {"past_actions": action, "past_observations": state}
        summed = {"totals": torch.cat([state, action], 1)} if s.totals else {}
        if s.products:
            summed["products"] = (state[:, :, None] * action[:, None]).flatten(1)
        return {name: x for name, x in recent.items() if getattr(s, name)}, summed

    def pasts(self, states: Tensor, actions: Tensor, times: Tensor) -> Past:
        """Return each row's past, for whole episodes at once."""
        (recent, summed), rows = self._records(states, actions), torch.arange(len(states))
        found = {name: _running_totals(x, times) for name, x in summed.items()}
        for name, x in recent.items():
            lags = torch.arange(1, getattr(self.lookback, name) + 1)
            found[name] = (
                x[(rows[:, None] - lags).clamp(min=0)] * (lags <= times[:, None])[..., None]
            )
        if self.lookback.first_observation:
            found["first"] = self.observation(states)[rows - times] * (times > 0)[:, None]
        return found | {"time": times[:, None].float()}

    def blank(self, states: Tensor) -> Past:
        """Return the past of episodes that start in these states."""
        recent, summed = self._records(states, self.action_mean.expand(len(states), -1))
        found = {name: torch.zeros_like(x) for name, x in summed.items()}
        for name, x in recent.items():
            found[name] = x.new_zeros(len(x), getattr(self.lookback, name), x.shape[1])
        if self.lookback.first_observation:
            found["first"] = torch.zeros_like(states)
        return found | {"time": torch.zeros_like(states[:, :1])}

    def advance(self, past: Past, states: Tensor, actions: Tensor) -> Past:
        """Return the past after those actions were taken in those states."""
        recent, summed = self._records(states, actions)
        found = {name: past[name] + x for name, x in summed.items()}
        for name, x in recent.items():
            found[name] = torch.cat([x[:, None], past[name]], 1)[:, :-1]
        if self.lookback.first_observation:
            found["first"] = past["first"].where(past["time"] > 0, self.observation(states))
        return found | {"time": past["time"] + 1}

    def forward(self, past: Past, states: Tensor) -> Tensor:
        return self.output(self._unscaled(past, states))

    def _unscaled(self, past: Past, states: Tensor) -> Tensor:
        s, state, time = self.lookback, self.observation(states), past["time"]
        features = [
            state,
            *(past[name] for name in ("totals", "products", "first") if name in past),
        ]
        if s.past_actions:
            features += [past["past_actions"].flatten(1), time.clamp(max=s.past_actions)]
        if s.past_observations:  # as changes, which are small beside the values themselves
            lags = torch.arange(1, s.past_observations + 1, device=time.device)
            changes = (state[:, None] - past["past_observations"]) * (lags <= time)[..., None]
            features.append(changes.flatten(1))
        if s.time:
            # An episode that outlasts all logged ones is not about to end, so it counts as midway.
            left = (self.horizon - 1 - time).where(time < self.horizon, self.horizon / 2)
            features += [left, (left == 0).float(), (-left / LAST_STEPS).exp()]
        return torch.cat(features, 1)
