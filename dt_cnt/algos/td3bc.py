"""TD3+BC (Fujimoto and Gu 2021): TD3 whose actor also stays near the data's actions."""

import torch
from pydantic import Field
from torch import Tensor, nn

from dt_cnt.algos.base import Algorithm, Losses
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest
from dt_cnt.data.transitions import TransitionBatch
from dt_cnt.models.critics import Critics, follow, frozen_copy, state_network
from dt_cnt.models.spec import Spec
from dt_cnt.settings.common import Section


class Networks(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.actor = state_network(spec, spec.num_actions).append(nn.Tanh())
        self.critics = Critics(spec)
        self.target_actor, self.target_critics = frozen_copy(self.actor), frozen_copy(self.critics)

    def forward(self, states: Nest) -> Tensor:
        return self.actor(states)


class Td3Bc(Algorithm):
    class Settings(Section):
        # The weight of the actor's Q term, after Q is divided by its mean absolute value.
        alpha: float = Field(default=2.5, ge=0)
        discount: float = Field(default=0.99, ge=0, le=1)  # The discount for one step.
        # The rate of the target networks' soft update.
        target_rate: float = Field(default=0.005, gt=0, le=1)
        # The standard deviation of the noise on the next action in a TD target.
        noise: float = Field(default=0.2, ge=0)
        # The noise on the next action is clipped to this size.
        noise_clip: float = Field(default=0.5, ge=0)
        # The actor and the target networks are updated once in this many updates of the critics.
        delay: int = Field(default=2, ge=1)

    actions = ("continuous",)

    def build(self) -> nn.Module:
        return Networks(self.spec)

    def optimisers(self, model: Networks) -> dict[str, nn.Module]:
        return {"critic": model.critics, "actor": model.actor}

    def phases(self, update: int) -> list[str]:
        return ["critic"] if update % self.settings.delay else ["critic", "actor"]

    def losses(
        self, phase: str, model: Networks, batch: TransitionBatch, hint: Hint | None
    ) -> Losses:
        s = self.settings
        if phase == "critic":
            with torch.no_grad():
                noise = s.noise * torch.randn_like(batch.actions)
                noise = noise.clamp(-s.noise_clip, s.noise_clip)
                next_actions = (model.target_actor(batch.next_states) + noise).clamp(-1, 1)
                next_value = model.target_critics(batch.next_states, next_actions).amin(0)
                target = batch.rewards + batch.discounts * next_value
            return {"critic": (model.critics(batch.states, batch.actions) - target).square().sum(0)}
        actions = model.actor(batch.states)
        [value] = model.critics(batch.states, actions, count=1)
        weight = s.alpha / value.detach().abs().mean()
        return {"actor": -weight * value, "bc": (actions - batch.actions).square().mean(-1)}

    def after_update(self, model: Networks, update: int) -> None:
        if "actor" in self.phases(update):
            follow(model.target_actor, model.actor, self.settings.target_rate)
            follow(model.target_critics, model.critics, self.settings.target_rate)
