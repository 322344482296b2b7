"""Discrete conservative Q-learning (Kumar et al. 2020), on double DQN with or without quantiles."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos.base import Algorithm, Losses
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.data.transitions import TransitionBatch
from dt_cnt.models.critics import Dqn, state_network, taken, td_target
from dt_cnt.settings.common import Section


def _td_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Huber's loss (...) for (..., 1), or quantile regression's (Dabney et al. 2018) for more."""
    if (count := values.shape[-1]) == 1:
        return F.huber_loss(values, targets, reduction="none").squeeze(-1)
    errors = targets.unsqueeze(-1) - values.unsqueeze(
        -2
    )  # (..., target quantile, predicted quantile)
    levels = (torch.arange(count, device=values.device) + 0.5) / count
    huber = F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    return (torch.where(errors < 0, 1 - levels, levels) * huber).sum(-1).mean(-1)


class Cql(Algorithm):
    class Settings(Section):
        alpha: float = Field(default=4.0, ge=0)  # The weight of the conservative term in the loss.
        # The number of quantiles of each action's return. With 1 it learns plain Q-values.
        quantiles: int = Field(default=200, ge=1, le=1000)
        discount: float = Field(default=0.99, ge=0, le=1)  # The discount for one step.
        horizon: int = Field(default=1, ge=1, le=50)  # The n of the n-step TD target.
        # The number of updates between copies to the target network.
        target_period: int = Field(default=2000, ge=1)
        clip_rewards: bool = True  # Clip rewards to between -1 and 1.

    actions = ("discrete",)

    def build(self) -> nn.Module:
        return Dqn(state_network(self.spec, self.spec.num_actions * self.settings.quantiles))

    def _quantiles(self, network: nn.Module, states: Nest) -> Tensor:
        return network(states).float().unflatten(-1, (self.spec.num_actions, -1))

    def losses(self, phase: str, model: Dqn, batch: TransitionBatch, hint: Hint | None) -> Losses:
        s, now = self.settings, self._quantiles(model.online, batch.states)  # (B, K, A, Q)
        with torch.no_grad():
            # Steps are consecutive, so most next states are among the states already computed.
            unseen = mapped(lambda walk: walk[:, max(now.shape[1], s.horizon) :], batch.walk)
            next_online = torch.cat([now[:, s.horizon :], self._quantiles(model.online, unseen)], 1)
            next_values = self._quantiles(model.target, batch.next_states)
            next_online = self.spec.masked(next_online.mean(-1), batch.next_states).unsqueeze(-1)
        targets = td_target(batch.rewards, batch.discounts, next_values, next_online)
        # By default cross-entropy, which equals logsumexp(Q) - Q(the data's action).
        values = self.spec.masked(now.mean(-1), batch.states)
        penalty = self.loss(values.flatten(0, 1), batch.actions.flatten())
        return {
            "td": _td_loss(taken(now, batch.actions), targets),
            "conservative": s.alpha * penalty.view(batch.mask.shape),
        }

    def after_update(self, model: Dqn, update: int) -> None:
        if (update + 1) % self.settings.target_period == 0:
            model.renew_target()

    def act(self, model: Dqn, states: Nest) -> Tensor:
        return self._quantiles(model, states).mean(-1)
