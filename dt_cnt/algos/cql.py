"""Discrete conservative Q-learning (Kumar et al. 2020), on double DQN with or without quantiles."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos.actor import Actor, State, Style
from dt_cnt.algos.base import Algorithm
from dt_cnt.algos.dqn import QNetworks, goal, taken
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.data.store import Store
from dt_cnt.data.transitions import Runs, Transitions


def _error(values: Tensor, goals: Tensor) -> Tensor:
    """Huber's loss (...) for (..., 1), or quantile regression's (Dabney et al. 2018) for more."""
    if (count := values.shape[-1]) == 1:
        return F.huber_loss(values, goals, reduction="none").squeeze(-1)
    gaps = goals.unsqueeze(-1) - values.unsqueeze(-2)  # (..., goal, quantile)
    levels = (torch.arange(count, device=values.device) + 0.5) / count
    huber = F.huber_loss(gaps, torch.zeros_like(gaps), reduction="none")
    return (torch.where(gaps < 0, 1 - levels, levels) * huber).sum(-1).mean(-1)


class Cql(Algorithm):
    def build(self) -> nn.Module:
        s, outputs = self.spec.model, self.spec.num_actions * self.spec.cql.quantiles
        return QNetworks(self.spec.encoder(), s.width, s.layers, outputs)

    def windows(self, store: Store, episodes: Sequence[int], on_disk: bool | None) -> Transitions:
        spec, s = self.spec, self.spec.cql
        looking = s.horizon, s.discount, s.clip_rewards
        return Transitions(
            store, spec.model.context, episodes, *looking, on_disk=on_disk, spaces=spec.spaces
        )

    def before_update(self, model: nn.Module, update: int) -> None:
        if update % self.spec.cql.target_period == 0:
            cast(QNetworks, model).renew_target()

    def predict(
        self, model: nn.Module, call: Callable[..., Any], batch: Runs, hint: Hint | None
    ) -> tuple[Tensor, Tensor]:
        networks, s, steps = cast(QNetworks, model), self.spec.cql, batch.actions.shape[1]

        def quantiles(network: Callable[..., Tensor], first: int, stop: int | None) -> Tensor:
            values = network(mapped(lambda states: states[:, first:stop], batch.states))
            return values.float().unflatten(-1, (self.spec.num_actions, s.quantiles))

        now = quantiles(call, 0, steps)  # (B, K, A, Q)
        with torch.no_grad():
            beyond = quantiles(networks.online, max(steps, s.horizon), None)
            judge = torch.cat([now[:, s.horizon :], beyond], 1)
            later = quantiles(networks.target, s.horizon, None)
        error = _error(
            taken(now, batch.actions), goal(batch.rewards, batch.discounts, later, judge)
        )
        # By default cross-entropy, which is the logsumexp of Q less the Q of the data's action.
        values = now.mean(-1)
        penalty = self.loss(values.flatten(0, 1), batch.actions.flatten()).view(error.shape)
        return values, error + s.alpha * penalty

    def actor(self, model: nn.Module, style: Style) -> Actor:
        return QActor(model, self.spec, style)


class QActor(Actor):
    def outputs(self, state: State, seen: Nest, target: Tensor, noise: Tensor) -> Tensor:
        return self.model(seen).unflatten(-1, (self.spec.num_actions, -1)).mean(-1)
