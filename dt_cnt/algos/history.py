"""Features of an episode's history: recent steps, running totals, the first observation and time.

They are not learned, so they are computed once for all logged steps. FQI, the behaviour model and
the simulators all read them. States are flat rows (N, D), and actions are flat rows (N, A).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dt_cnt.data import units
from dt_cnt.models.encoders import Standardise

Past = dict[str, Tensor]  # The history so far. Each is (N, ...), and zero at an episode's start.
END_DECAY = 4  # One feature is exp(-steps left / END_DECAY).


class Lookback(NamedTuple):
    """Which parts of the history are read, in addition to the current observation."""

    past_actions: int = 0
    past_observations: int = 0
    totals: bool = False  # sums of the episode's observations and actions so far
    products: bool = False  # sums of each observation value times each action value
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
    """For each row, return the sum of the earlier rows of its episode."""
    before = rows.double().cumsum(0) - rows
    return (before - before[torch.arange(len(rows)) - times]).float()


class HistoryFeatures(nn.Module):
    """Maps a `Past` and the current state to standardised features (N, size)."""

    action_mean: Tensor
    horizon: Tensor  # the length of the longest logged episode

    def __init__(self, lookback: Lookback, observed: int, actions: int) -> None:
        super().__init__()
        self.lookback, self.size = lookback, lookback.size(observed, actions)
        self.observation = Standardise((observed,), None)
        self.output = Standardise((self.size,), None)
        self.register_buffer("action_mean", torch.zeros(actions))
        self.register_buffer("horizon", torch.ones(()))

    def table(self, states: Tensor, actions: Tensor, times: Tensor, fit: bool = False) -> Tensor:
        """Return the features of consecutive whole episodes, whose timesteps are `times` (N,).

        With `fit`, first compute the statistics that standardise them.
        """
        if fit:
            self.observation = Standardise((), units.moments(states))
            self.action_mean, self.horizon = actions.mean(0), times.max().float() + 1
        raw = self._unscaled(self.pasts(states, actions, times), states)
        if fit:
            self.output = Standardise((), units.moments(raw))
        return self.output(raw)

    def _step_terms(self, states: Tensor, actions: Tensor) -> tuple[Past, Past]:
        """Return what a step appends to the recent steps, and what it adds to the totals."""
        state, action = self.observation(states), actions - self.action_mean
        recent = {"past_actions": action, "past_observations": state}
        summed = {"totals": torch.cat([state, action], 1)} if self.lookback.totals else {}
        if self.lookback.products:
            summed["products"] = (state[:, :, None] * action[:, None]).flatten(1)
        return {name: x for name, x in recent.items() if getattr(self.lookback, name)}, summed

    def pasts(self, states: Tensor, actions: Tensor, times: Tensor) -> Past:
        """Return every row's past at once. It equals `initial` followed by repeated `advance`."""
        (recent, summed), rows = self._step_terms(states, actions), torch.arange(len(states))
        past = {name: _running_totals(x, times) for name, x in summed.items()}
        for name, x in recent.items():
            lags = torch.arange(1, getattr(self.lookback, name) + 1)
            in_episode = (lags <= times[:, None])[..., None]  # (N, lags, 1)
            past[name] = x[(rows[:, None] - lags).clamp(min=0)] * in_episode
        if self.lookback.first_observation:
            past["first"] = self.observation(states)[rows - times] * (times > 0)[:, None]
        return past | {"time": times[:, None].float()}

    def initial(self, states: Tensor) -> Past:
        """Return the empty past of episodes that start in these states."""
        recent, summed = self._step_terms(states, self.action_mean.expand(len(states), -1))
        past = {name: torch.zeros_like(x) for name, x in summed.items()}
        for name, x in recent.items():
            past[name] = x.new_zeros(len(x), getattr(self.lookback, name), x.shape[1])
        if self.lookback.first_observation:
            past["first"] = torch.zeros_like(states)
        return past | {"time": torch.zeros_like(states[:, :1])}

    def advance(self, past: Past, states: Tensor, actions: Tensor) -> Past:
        """Return the past one step later, after these actions were taken in these states."""
        recent, summed = self._step_terms(states, actions)
        after = {name: past[name] + x for name, x in summed.items()}
        for name, x in recent.items():
            after[name] = torch.cat([x[:, None], past[name]], 1)[:, :-1]
        if self.lookback.first_observation:
            after["first"] = past["first"].where(past["time"] > 0, self.observation(states))
        return after | {"time": past["time"] + 1}

    def forward(self, past: Past, states: Tensor) -> Tensor:
        return self.output(self._unscaled(past, states))

    def _unscaled(self, past: Past, states: Tensor) -> Tensor:
        reads, state, time = self.lookback, self.observation(states), past["time"]
        features = [state] + [past[key] for key in ("totals", "products", "first") if key in past]
        if reads.past_actions:
            features += [past["past_actions"].flatten(1), time.clamp(max=reads.past_actions)]
        if reads.past_observations:  # Differences show small changes that raw values would hide.
            lags = torch.arange(1, reads.past_observations + 1, device=time.device)
            changes = (state[:, None] - past["past_observations"]) * (lags <= time)[..., None]
            features.append(changes.flatten(1))
        if reads.time:
            # An episode that outlasts all logged ones is treated as half done, not as ending.
            left = (self.horizon - 1 - time).where(time < self.horizon, self.horizon / 2)
            features += [left, (left == 0).float(), (-left / END_DECAY).exp()]
        return torch.cat(features, 1)
