"""Predicting the data's actions from a window of steps: `dt`, `bc`, and any model of one's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.algos.actor import Actor, State, checked
from dt_cnt.algos.base import Algorithm
from dt_cnt.algos.dt import DecisionTransformer
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.windows import Batch


class Imitation(Algorithm):
    def build(self) -> nn.Module:
        return DecisionTransformer(self.spec)

    def predict(
        self, model: nn.Module, call: Callable[..., Any], batch: Batch, hint: Hint | None
    ) -> tuple[Tensor, Tensor]:
        # A user's own model need not take a hint unless the method gives one.
        outputs = call(*batch[:4], **({} if hint is None else {"hint": hint}))
        outputs = checked(outputs, (*batch.mask.shape, self.spec.num_actions))
        losses = self.spec.target.loss(outputs.flatten(0, 1), batch.actions.flatten(0, 1))
        return outputs, losses.view(batch.mask.shape)

    def actor(self, model: nn.Module) -> Actor:
        return WindowActor(model, self.spec)


class WindowActor(Actor):
    def forward(
        self, state: State, seen: Tensor, target: Tensor, last: Tensor, noise: Tensor, step: int
    ) -> Tensor:
        """Return logits (games, A) at episode time `step`, and bring `state` up to date."""
        model, returns = self.model, self.push(state, "returns", target)
        # The newest action is a placeholder, which no logit of this step can see.
        past = self.push(state, "actions", last)
        actions = torch.cat([past[:, 1:], torch.zeros_like(past[:, :1])], 1)
        first_step = torch.full((len(seen),), step + 1 - actions.shape[1], device=seen.device)
        extra = {}
        if self.spec.cnt.conditional:
            y = self.push(state, "noise", noise).contiguous()
            extra["hint"] = Hint(torch.ones_like(returns).contiguous(), y)
        if type(model) is DecisionTransformer:  # a step's features last while it is in the window
            features = self.push(state, "features", model.encoder(seen))
            return model.decide(returns, features, actions, first_step, **extra, last=True)[:, 0]
        states = self.push(state, "states", seen).contiguous()
        outputs = model(returns.contiguous(), states, actions, first_step, **extra)
        return checked(outputs, (*returns.shape, self.spec.num_actions))[:, -1]
