"""Fitted Q iteration for logs: critics that read history, and a policy that stays within the data.

As in batch-constrained Q-learning (Fujimoto et al. 2019), the policy picks only among actions that
a model of the logged policy supports. Targets are those of Q(lambda) with off-policy corrections
(Harutyunyan et al. 2016). Each critic weighs the episodes by a bootstrap of its own, so they
disagree where the logs are too few, and the policy counts that against an action.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from dt_cnt.algos import ensembles, lookback
from dt_cnt.algos.actor import Actor, PlayOptions, State
from dt_cnt.algos.base import Algorithm, Loss, Losses
from dt_cnt.algos.behaviour import MODES, Behaviour
from dt_cnt.algos.history import HistoryFeatures, Lookback
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest, leaves, mapped
from dt_cnt.data.step_table import StepBatch, Steps, flat, width
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.models.critics import follow, frozen_copy
from dt_cnt.models.spec import ActionCoder, Spec
from dt_cnt.settings.common import Section

UNSUPPORTED = (
    1e4  # lowers such an action's score, which keeps their order if a mask leaves no other
)
LEAST_WEIGHT = 0.1  # of a mode of the logged policy, for actions to be drawn near it
BOOTSTRAP_ROWS = 2**14  # of weights, which episodes share beyond that many
MAX_CANDIDATES, SHORT_EPISODE = 1024, 20


class Networks(nn.Module):
    low: Tensor  # the features' range in the logs, within which play keeps them
    high: Tensor
    reward_offset: Tensor
    value_scale: Tensor
    sparsity: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        s, n, hidden = spec.settings, spec.num_actions, spec.model.width
        reads = Lookback(*(getattr(s, name) for name in Lookback._fields))
        self.features = HistoryFeatures(reads, width(spec.spaces.observation), n)
        size, self.pessimism = self.features.size, s.pessimism
        self.behaviour = Behaviour(size, n, spec.continuous)
        # For choices, a critic gives the state's value, and then what each action adds to it.
        shape = (size + n, 1) if spec.continuous else (size, 1 + n)
        self.critics = ensembles.Ensemble(s.critics, *shape, hidden)
        self.target_critics = frozen_copy(self.critics)
        self.actor = ensembles.Ensemble(1, size, MODES * n, hidden) if spec.continuous else None
        for name in ("low", "high"):
            self.register_buffer(name, torch.zeros(size))
        for name in ("reward_offset", "value_scale", "sparsity"):
            self.register_buffer(name, torch.zeros(()))

    def q_values(self, critics: nn.Module, x: Tensor, actions: Tensor | None = None) -> Tensor:
        """Return Q (count, N, C) of every choice, or of continuous actions (N, C, A)."""
        if actions is None:
            outputs = critics(x)
            return outputs[..., :1] + outputs[..., 1:]
        pairs = torch.cat([x[:, None].expand(-1, actions.shape[1], -1), 2 * actions], -1)
        return critics(pairs.flatten(0, 1)).view(-1, *actions.shape[:2])

    def candidates(self, x: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the actions to pick from, their logged probability (N, C) and their support.

        Continuous ones (N, C, A) are the actor's, one near each mode of the logged policy.
        """
        if self.actor is None:
            logs = self.behaviour.choices(x)
            return None, logs.exp(), logs >= self.behaviour.threshold.minimum(logs.amax(-1, True))
        logs, means, stds = self.behaviour.modes(x)
        reach = math.sqrt(1 + 2 / means.shape[-1])  # of one value, a uniform distribution's edge
        actions = means + reach * stds * self.actor(x)[0].view_as(means).tanh()
        clipped = actions + (actions.clamp(-1, 1) - actions).detach()
        return clipped, logs.exp(), logs >= math.log(LEAST_WEIGHT)

    def scores(self, q_values: Tensor, chances: Tensor, supported: Tensor) -> Tensor:
        """Return the critics' lower bound (N, C) on each action's gain over the logged policy."""
        gains = q_values - (q_values * chances).sum(-1, keepdim=True)
        mean = gains.mean(0)
        doubt = (gains - mean).square().mean(0).sqrt()
        return mean - self.pessimism * doubt - UNSUPPORTED * (~supported).float()

    def forward(self, x: Tensor) -> Tensor:
        """Return the scores (N, n) of choices, or the best continuous action (N, A)."""
        actions, chances, supported = self.candidates(x)
        scores = self.scores(self.q_values(self.critics, x, actions), chances, supported)
        if actions is None:
            return scores
        return actions.gather(1, scores.argmax(1)[:, None, None].expand_as(actions[:, :1]))[:, 0]


class Fqi(Algorithm):
    class Settings(Section):
        # The history that it reads. What is unset is read if it helps on held-out episodes.
        past_actions: int | None = Field(default=None, ge=0, le=256)
        past_observations: int | None = Field(default=None, ge=0, le=256)
        totals: bool | None = None
        products: bool | None = None
        first_observation: bool | None = None
        time: bool | None = None
        # Whether an episode's last logged step is the end of the task, whatever its flag says.
        finite: bool | None = None
        discount: float | None = Field(default=None, ge=0, le=1)  # unset: by the episodes' length
        trace: float = Field(default=0.9, ge=0, le=1)  # lambda
        horizon: int = Field(default=6, ge=1, le=50)  # logged steps in a target
        critics: int = Field(default=5, ge=1, le=100)
        pessimism: float = Field(default=1.0, ge=0)  # in the critics' standard deviations
        sparsity: float = Field(default=0.05, ge=0)  # of the group lasso on the critics' inputs
        target_rate: float = Field(default=0.1, gt=0, le=1)

    update_range = 500, 4000
    has_default_target = reports_action_error = takes_init_from = False

    @classmethod
    def infer_from_data(
        cls, settings: Any, store: Store, steps: int | None, chunk: int
    ) -> dict[str, Any]:
        if any(part.kind == "image" for _, part in leaves(store.spaces.observation.nest)):
            raise UserError("FQI reads no images. Pass --policy dt, or --critic.")
        if store.spaces.action.size > MAX_CANDIDATES:
            raise UserError(f"FQI takes up to {MAX_CANDIDATES:,} actions. Pass --policy dt.")
        longest, found = int(store.lengths.max()), Lookback()
        if any(getattr(settings, name) is None for name in Lookback._fields):
            found = lookback.needed(store)
        at_longest = store.lengths == longest
        # Episodes of one length are whole if outcomes depend on the time, or if they are short and
        # show no state to go on from.
        short = longest <= SHORT_EPISODE and not store.has_final.any()
        finite = at_longest.all() and (found.time or short)
        ends = finite or (store.terminated & at_longest).mean() >= 0.1
        reach = max(2 * longest if ends else min(steps or longest, 200) / 2, 10)
        unset = {
            "time": bool(ends or found.time),
            "finite": bool(finite),
            "discount": 1 - 1 / reach,
        }
        return found._asdict() | unset

    def __init__(self, spec: Spec, loss: Loss | None = None) -> None:
        super().__init__(spec, loss)
        if spec.model.context != 1 or spec.own_encoder:
            raise UserError(
                "--policy fqi takes no --encoder and no model.context. fqi.past_actions and "
                "fqi.past_observations set its history."
            )
        weights = np.random.default_rng(0).exponential(size=(self.settings.critics, BOOTSTRAP_ROWS))
        self._bootstrap = torch.from_numpy(weights).float()

    def build(self) -> nn.Module:
        return Networks(self.spec)

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> Steps:
        ahead = min(self.settings.horizon, int(store.lengths.max()))
        steps = Steps(store, episodes, ahead, **options)
        steps.terminated |= self.settings.finite
        return steps

    def prepare(self, model: Any, training: Any, held_out: Any) -> None:
        """Fit the features' scales and the logged policy, and give each step its features."""
        spec, table = self.spec, training.table()

        def coded(steps: Steps) -> Tensor:
            taken = steps.actions[:-1]
            return (
                ActionCoder(spec).encode(taken)
                if spec.continuous
                else flat(spec.spaces.action, taken)
            )

        x = model.features.table(table.states, coded(training), table.times, fit=True)
        model.behaviour.fit(x, coded(training), table.times)
        model.low, model.high = x.aminmax(dim=0)
        for steps in filter(None, (training, held_out)):
            states = flat(spec.spaces.observation, steps.states)
            x = model.features.table(states, steps.with_finals(coded(steps)), steps.times())
            steps.features = x.clamp(model.low, model.high)
        # An offset changes no policy where nothing can end an episode early.
        model.reward_offset.fill_(table.rewards.mean() if training.fixed_horizon else 0)
        reach = min(table.times.max().item() + 1, 1 / max(1 - self.settings.discount, 1e-9))
        size = (table.rewards - model.reward_offset).square().mean().sqrt()
        model.value_scale.fill_(size * math.sqrt(reach) or 1)
        model.sparsity.fill_(self.settings.sparsity / math.sqrt(len(training) * reach))

    def optimisers(self, model: Networks) -> dict[str, nn.Module]:
        return {"critic": model.critics} | ({"actor": model.actor} if model.actor else {})

    def _q_taken(self, model: Networks, critics: nn.Module, x: Tensor, actions: Tensor) -> Tensor:
        if self.spec.continuous:
            return model.q_values(critics, x, actions[:, None])[..., 0]
        return torch.take_along_dim(model.q_values(critics, x), actions[None, :, None], -1)[..., 0]

    @torch.no_grad()
    def _td_targets(self, model: Networks, batch: StepBatch) -> Tensor:
        """Return each critic's target (count, B). All follow the action that the policy takes."""
        s, (size, ahead) = self.settings, batch.rewards.shape
        x, taken = batch.features[:, 1:].flatten(0, 1), batch.actions.roll(-1, 1).flatten(0, 1)
        actions, chances, supported = model.candidates(x)
        if actions is None:
            q_values = model.q_values(model.target_critics, x)
            q_taken = torch.take_along_dim(q_values, taken[None, :, None], -1)
        else:
            both = model.q_values(model.target_critics, x, torch.cat([actions, taken[:, None]], 1))
            q_values, q_taken = both[..., :-1], both[..., -1]
        scores = model.scores(q_values, chances, supported)
        best = scores.masked_fill(~batch.allowed[:, 1:].flatten(0, 1), -torch.inf).argmax(-1)
        values = torch.take_along_dim(q_values, best[None, :, None], -1).view(-1, size, ahead)
        rewards = (batch.rewards - model.reward_offset) / model.value_scale
        one_step = rewards + s.discount * batch.continues * values  # (count, B, n)
        later_errors = (one_step[..., 1:] - q_taken.view_as(values)[..., :-1]) * batch.logged[:, 1:]
        decay = (s.discount * s.trace) ** torch.arange(1, ahead, device=x.device)
        return one_step[..., 0] + (later_errors * decay).sum(-1)

    def losses(self, phase: str, model: Networks, batch: StepBatch, hint: Hint | None) -> Losses:
        x = batch.features[:, 0]
        if phase == "actor":
            actions, chances, _ = model.candidates(x)
            q_values = model.q_values(model.critics, x, actions).mean(0)
            return {"actor": -(q_values * chances).sum(-1, keepdim=True)}
        if self._bootstrap.device != x.device:
            self._bootstrap = self._bootstrap.to(x.device)
        errors = self._q_taken(model, model.critics, x, batch.actions[:, 0])
        errors = (errors - self._td_targets(model, batch)).square()
        weighted = errors * self._bootstrap[:, batch.episodes % BOOTSTRAP_ROWS]
        penalty = model.sparsity * model.critics.input_norm().mean()
        return {"critic": weighted.mean(0)[:, None], "sparsity": penalty.expand(len(x), 1)}

    def phases(self, update: int) -> list[str]:
        return ["critic", "actor"] if self.spec.continuous and update % 2 == 0 else ["critic"]

    def after_update(self, model: Networks, update: int) -> None:
        follow(model.target_critics, model.critics, self.settings.target_rate)

    def held_out(self, model: Any, batch: Any, hint: Hint | None) -> tuple[Tensor, Tensor]:
        found = model(batch.features[:, 0])
        if not self.spec.continuous:
            found = found.masked_fill(~batch.allowed[:, 0], -torch.inf).argmax(-1)
        return found[:, None], self.losses("critic", model, batch, hint)["critic"]

    def actor(self, model: Any, options: PlayOptions) -> Actor:
        return HistoryActor(model, self.spec, options)


class HistoryActor(Actor):
    def outputs(self, state: State, seen: Nest, target: Tensor, noise: Tensor) -> Tensor:
        spec, model = self.spec, self.model
        assert isinstance(model, Networks)
        observed = flat(spec.spaces.observation, seen)
        past = model.features.blank(observed)
        if "history" in state:  # which in an export it is from the start
            last = state["actions"][:, 0]
            last = last if spec.continuous else flat(spec.spaces.action, last)
            after = model.features.advance(state["history"], state["observed"], last)
            started = state["steps"] > 1
            past = mapped(lambda x: x * started.view(-1, *[1] * (x.ndim - 1)), after)
        blank = target.new_zeros(len(target), 1, spec.num_actions)
        state["actions"] = blank if spec.continuous else blank[..., 0].long()
        state |= {"history": past, "observed": observed}
        return model(model.features(past, observed).clamp(model.low, model.high))
