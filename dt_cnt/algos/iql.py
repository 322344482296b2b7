"""Implicit Q-learning (Kostrikov et al. 2021). It values only the data's own actions."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from dt_cnt.algos.base import Algorithm, Losses
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest
from dt_cnt.data.transitions import TransitionBatch
from dt_cnt.models.critics import Critics, follow, frozen_copy, state_network
from dt_cnt.models.spec import Spec
from dt_cnt.settings.common import Section

LOG_STD_RANGE = -5.0, 2.0


class Policy(nn.Module):
    """Logits, or the mean of a Gaussian whose std is the same in every state."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.network, self.masked = state_network(spec, spec.num_actions), spec.masked
        # The log of the std, under the name that saved models use.
        self.log_spread = nn.Parameter(torch.zeros(spec.num_actions)) if spec.continuous else None

    def forward(self, states: Nest) -> Tensor:
        outputs = self.network(states)
        return self.masked(outputs, states) if self.log_spread is None else outputs.tanh()

    def log_prob(self, states: Nest, actions: Tensor) -> Tensor:
        if self.log_spread is None:
            return Categorical(logits=self(states), validate_args=False).log_prob(actions)
        std = self.log_spread.clamp(*LOG_STD_RANGE).exp()
        return Normal(self(states), std, validate_args=False).log_prob(actions).sum(-1)


class Networks(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.policy, self.critics, self.value = Policy(spec), Critics(spec), state_network(spec, 1)
        self.target_critics = frozen_copy(self.critics)

    def forward(self, states: Nest) -> Tensor:
        return self.policy(states)


class Iql(Algorithm):
    class Settings(Section):
        # The expectile of Q that the value function learns. Higher values are more optimistic.
        expectile: float = Field(default=0.7, gt=0, lt=1)
        # The inverse temperature of the advantage weights. Higher values are greedier.
        temperature: float = Field(default=3.0, ge=0)
        max_weight: float = Field(default=100.0, gt=0)  # The largest advantage weight.
        discount: float = Field(default=0.99, ge=0, le=1)  # The discount for one step.
        # The rate of the target networks' soft update.
        target_rate: float = Field(default=0.005, gt=0, le=1)
        # Rewards are multiplied by this. Unset, it is the longest episode's length divided by the
        # range of the returns, as in the paper's locomotion tasks.
        reward_scale: float | None = Field(default=None, gt=0)
        reward_shift: float = 0.0  # This is added to each reward after the scaling.

    def build(self) -> nn.Module:
        return Networks(self.spec)

    def optimisers(self, model: Networks) -> dict[str, nn.Module]:
        return {"critic": nn.ModuleList([model.critics, model.value]), "actor": model.policy}

    def phases(self, update: int) -> list[str]:
        return ["critic+actor"]

    def rate(self, phase: str, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2 if phase == "actor" else 1.0

    def losses(
        self, phase: str, model: Networks, batch: TransitionBatch, hint: Hint | None
    ) -> Losses:
        s, spec = self.settings, self.spec
        with torch.no_grad():
            scale = s.reward_scale or (spec.max_timestep + 1) / spec.return_range
            next_value = model.value(batch.next_states).squeeze(-1)
            td_target = scale * batch.rewards + s.reward_shift + batch.discounts * next_value
        target_q = model.target_critics(batch.states, batch.actions).amin(0)
        advantage = target_q - model.value(batch.states).squeeze(-1)
        weight = (s.temperature * advantage.detach()).exp().clamp(max=s.max_weight)
        return {
            "value": torch.where(advantage > 0, s.expectile, 1 - s.expectile) * advantage.square(),
            "critic": (model.critics(batch.states, batch.actions) - td_target).square().sum(0),
            "actor": -weight * model.policy.log_prob(batch.states, batch.actions),
        }

    def after_update(self, model: Networks, update: int) -> None:
        follow(model.target_critics, model.critics, self.settings.target_rate)
