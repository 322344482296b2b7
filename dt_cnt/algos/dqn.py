"""Deep Q-learning (Mnih et al. 2015). The collector runs it online, and `--policy dqn` offline."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos.base import Algorithm, Losses
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest
from dt_cnt.data.transitions import TransitionBatch
from dt_cnt.models.critics import Dqn, state_network, taken, td_target
from dt_cnt.settings.common import Section


class DeepQLearning(Algorithm):
    class Settings(Section):
        discount: float = Field(default=0.99, ge=0, le=1)  # The discount for one step.
        horizon: int = Field(default=1, ge=1, le=50)  # The n of the n-step TD target.
        # The number of updates between copies to the target network.
        target_period: int = Field(default=2000, ge=1)
        clip_rewards: bool = True  # Clip rewards to between -1 and 1.
        # Whether a Q-value is the state's value plus the action's advantage (Wang et al. 2016).
        dueling: bool = False
        huber: bool = False  # Whether the loss is Huber's, and not the squared error.

    actions = ("discrete",)
    has_default_target = False

    def build(self) -> nn.Module:
        return Dqn(state_network(self.spec, self.spec.num_actions + self.settings.dueling))

    def _values(self, network: nn.Module, states: Nest) -> Tensor:
        outputs = network(states).float()
        if not self.settings.dueling:
            return outputs
        value, advantages = outputs[..., :1], outputs[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)

    def losses(self, phase: str, model: Dqn, batch: TransitionBatch, hint: Hint | None) -> Losses:
        now = self._values(model.online, batch.states).unsqueeze(-1)  # (B, K, A, 1)
        with torch.no_grad():
            later = self._values(model.target, batch.next_states)
            later = self.spec.masked(later, batch.next_states).unsqueeze(-1)
        targets = td_target(batch.rewards, batch.discounts, later, later)
        loss = F.huber_loss if self.settings.huber else F.mse_loss
        return {"loss": loss(taken(now, batch.actions), targets, reduction="none").squeeze(-1)}

    def after_update(self, model: Dqn, update: int) -> None:
        if (update + 1) % self.settings.target_period == 0:
            model.renew_target()

    def act(self, model: Dqn, states: Nest) -> Tensor:
        return self._values(model.online, states)
