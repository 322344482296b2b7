"""An algorithm as a plugin: one step of policy improvement (Brandfonbrener et al. 2021).

It fits the behaviour policy's value V, and clones actions with weights exp(greed * advantage).

dt-cnt train-gym --env Pendulum-v1 --policy examples.one_step:OneStep --set algorithm.greed=2
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import dt_cnt


class Networks(nn.Module):
    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.actor = dt_cnt.state_network(spec, spec.num_actions)
        self.value = dt_cnt.state_network(spec, 1)
        self.target = dt_cnt.frozen_copy(self.value)

    def forward(self, states: Any) -> Tensor:
        """Return logits or a continuous action. Rollouts call this."""
        return self.actor(states)


class OneStep(dt_cnt.Algorithm):
    @dataclass
    class Settings:
        discount: float = 0.95
        greed: float = 3.0  # the inverse temperature of the advantage weights

    presets = {"quick": {"steps": 4000}}

    def build(self) -> nn.Module:
        return Networks(self.spec)

    def optimisers(self, model: Networks) -> dict[str, nn.Module]:
        return {"critic": model.value, "actor": model.actor}

    def losses(self, phase: str, model: Networks, batch: Any, hint: Any) -> dict[str, Tensor]:
        goal = batch.rewards + batch.discounts * model.target(batch.next_states).squeeze(-1)
        advantage = goal - model.value(batch.states).squeeze(-1)  # (B, K)
        if phase == "critic":
            return {"value": advantage.square()}
        with torch.no_grad():
            weight = (self.settings.greed * advantage / advantage.std()).exp().clamp(max=20)
        errors = self.loss(model.actor(batch.states).flatten(0, 1), batch.actions.flatten(0, 1))
        return {"actor": weight * errors.view_as(weight)}

    def after_update(self, model: Networks, update: int) -> None:
        dt_cnt.follow(model.target, model.value, 0.05)
