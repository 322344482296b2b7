"""Fitted Q iteration (FQI), the default policy for logs. docs/fqi.md has the equations.

As in batch-constrained Q-learning (Fujimoto et al. 2019), the policy picks only among actions that
a model of the behaviour policy supports. The targets are Q(lambda)'s (Harutyunyan et al. 2016).
The critics are bootstrapped, and the policy avoids actions on which they disagree.
Shapes: K critics, N rows of features `x`, C candidate actions, and A values in a continuous action.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from dt_cnt.algos import ensembles, lookback
from dt_cnt.algos.actor import Actor, ActorOptions, State
from dt_cnt.algos.base import Algorithm, Loss, Losses
from dt_cnt.algos.behaviour import COMPONENTS, Behaviour
from dt_cnt.algos.history import HistoryFeatures, Lookback
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest, leaves, mapped
from dt_cnt.data.step_table import StepBatch, StepWindows, flat, width
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.models.critics import follow, frozen_copy
from dt_cnt.models.spec import ActionCoder, Spec
from dt_cnt.settings.common import Section

UNSUPPORTED_PENALTY = 1e4  # It is finite, so that actions stay ordered if none is supported.
MIN_COMPONENT_WEIGHT = 0.1  # A lighter component of the behaviour mixture proposes no action.
BOOTSTRAP_ROWS = 2**14  # With more episodes than this, some share their bootstrap weights.
MAX_CANDIDATES, SHORT_EPISODE = 1024, 20


class Networks(nn.Module):
    low: Tensor  # Features are clipped to their range in the logs, from `low` to `high`.
    high: Tensor
    reward_offset: Tensor
    value_scale: Tensor  # The critics learn from (reward - reward_offset) / value_scale.
    sparsity: Tensor  # the weight of the group lasso

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        s, n, hidden = spec.settings, spec.num_actions, spec.model.width
        reads = Lookback(*(getattr(s, name) for name in Lookback._fields))
        self.features = HistoryFeatures(reads, width(spec.spaces.observation), n)
        size, self.pessimism = self.features.size, s.pessimism
        self.behaviour = Behaviour(size, n, spec.continuous)
        # With discrete actions, a critic is a duelling network: a value and n advantages.
        shape = (size + n, 1) if spec.continuous else (size, 1 + n)
        self.critics = ensembles.Ensemble(s.critics, *shape, hidden)
        self.target_critics = frozen_copy(self.critics)
        self.actor = (
            ensembles.Ensemble(1, size, COMPONENTS * n, hidden) if spec.continuous else None
        )
        for name in ("low", "high"):
            self.register_buffer(name, torch.zeros(size))
        for name in ("reward_offset", "value_scale", "sparsity"):
            self.register_buffer(name, torch.zeros(()))

    def q_values(self, critics: nn.Module, x: Tensor, actions: Tensor | None = None) -> Tensor:
        """Return Q (K, N, C) of every discrete action, or of continuous actions (N, C, A)."""
        if actions is None:
            outputs = critics(x)
            return outputs[..., :1] + outputs[..., 1:]
        pairs = torch.cat([x[:, None].expand(-1, actions.shape[1], -1), 2 * actions], -1)
        return critics(pairs.flatten(0, 1)).view(-1, *actions.shape[:2])

    def candidates(self, x: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the candidate actions, their behaviour probabilities (N, C) and their support.

        The actor proposes a continuous action near each component of the behaviour mixture.
        """
        if self.actor is None:  # Every action is a candidate, and the likeliest is supported.
            log_mu = self.behaviour.log_probs(x)
            threshold = self.behaviour.threshold.minimum(log_mu.amax(-1, True))
            return None, log_mu.exp(), log_mu >= threshold
        log_weights, means, stds = self.behaviour.mixture(x)
        radius = math.sqrt(1 + 2 / means.shape[-1])  # in stds. For A = 1, a uniform's half-width.
        actions = means + radius * stds * self.actor(x)[0].view_as(means).tanh()
        clipped = actions + (actions.clamp(-1, 1) - actions).detach()  # straight-through gradient
        return clipped, log_weights.exp(), log_weights >= math.log(MIN_COMPONENT_WEIGHT)

    def scores(self, q_values: Tensor, mu: Tensor, supported: Tensor) -> Tensor:
        """Return a lower confidence bound (N, C) on each advantage over the behaviour policy."""
        advantages = q_values - (q_values * mu).sum(-1, keepdim=True)
        mean = advantages.mean(0)
        std = (advantages - mean).square().mean(0).sqrt()
        return mean - self.pessimism * std - UNSUPPORTED_PENALTY * (~supported).float()

    def forward(self, x: Tensor) -> Tensor:
        """Return the scores (N, C) of discrete actions, or the best continuous action (N, A)."""
        actions, mu, supported = self.candidates(x)
        scores = self.scores(self.q_values(self.critics, x, actions), mu, supported)
        if actions is None:
            return scores
        return actions.gather(1, scores.argmax(1)[:, None, None].expand_as(actions[:, :1]))[:, 0]


class Fqi(Algorithm):
    class Settings(Section):
        # How many past actions it reads. Unset, this and the next five are chosen from the data.
        past_actions: int | None = Field(default=None, ge=0, le=256)
        # How many past observations it reads.
        past_observations: int | None = Field(default=None, ge=0, le=256)
        # Whether it reads the sums of the episode's observations and actions so far.
        totals: bool | None = None
        # Whether it reads the sums of each observation value times each action value.
        products: bool | None = None
        # Whether it reads the episode's first observation.
        first_observation: bool | None = None
        # Whether it reads the number of steps that are left.
        time: bool | None = None
        # Whether every logged episode counts as terminated. Unset, it is inferred from the data.
        finite: bool | None = None
        # The discount for one step. Unset, it follows from the episodes' length.
        discount: float | None = Field(default=None, ge=0, le=1)
        # The lambda of the Q(lambda) targets.
        trace: float = Field(default=0.9, ge=0, le=1)
        # The number of logged steps in a target.
        horizon: int = Field(default=6, ge=1, le=50)
        # The size of the ensemble of critics.
        critics: int = Field(default=5, ge=1, le=100)
        # How many of the critics' standard deviations are subtracted from an action's advantage.
        pessimism: float = Field(default=1.0, ge=0)
        # The weight of the group lasso on the critics' inputs.
        sparsity: float = Field(default=0.05, ge=0)
        # The rate of the target networks' soft update.
        target_rate: float = Field(default=0.1, gt=0, le=1)

    update_range = 500, 4000
    has_default_target = reports_action_error = takes_init_from = False

    @classmethod
    def infer_from_data(
        cls, settings: Any, store: Store, steps: int | None, chunk: int
    ) -> dict[str, Any]:
        if any(part.kind == "image" for _, part in leaves(store.spaces.observation.nest)):
            raise UserError("FQI cannot read images. Pass --policy dt, or --critic.")
        if store.spaces.action.size > MAX_CANDIDATES:
            raise UserError(f"FQI takes up to {MAX_CANDIDATES:,} actions. Pass --policy dt.")
        longest, history = int(store.lengths.max()), Lookback()
        if any(getattr(settings, name) is None for name in Lookback._fields):
            history = lookback.needed(store)
        at_longest = store.lengths == longest
        # Episodes of equal length have a finite horizon if their outcomes depend on the time, or if
        # they are short and have no final observation to bootstrap from.
        short = longest <= SHORT_EPISODE and not store.has_final.any()
        finite = bool(at_longest.all() and (history.time or short))
        has_deadline = finite or bool((store.terminated & at_longest).mean() >= 0.1)
        horizon = max(2 * longest if has_deadline else min(steps or longest, 200) / 2, 10)
        history = history._replace(time=has_deadline or history.time)
        return history._asdict() | {"finite": finite, "discount": 1 - 1 / horizon}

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

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> StepWindows:
        n = min(self.settings.horizon, int(store.lengths.max()))
        steps = StepWindows(store, episodes, n, **options)
        steps.terminated |= self.settings.finite
        return steps

    def prepare(self, model: Any, training: Any, held_out: Any) -> None:
        """Fit the behaviour model and all scales, and compute the features of every step."""
        spec, table = self.spec, training.table()
        encode = ActionCoder(spec).encode if spec.continuous else partial(flat, spec.spaces.action)
        actions = encode(training.actions[:-1])
        x = model.features.table(table.states, actions, table.times, fit=True)
        model.behaviour.fit(x, actions, table.times)
        model.low, model.high = x.aminmax(dim=0)
        for steps in filter(None, (training, held_out)):
            states, taken = flat(spec.spaces.observation, steps.states), encode(steps.actions[:-1])
            x = model.features.table(states, steps.with_finals(taken), steps.times())
            steps.features = x.clamp(model.low, model.high)
        # Centring the rewards leaves the best policy unchanged only if no episode can end early.
        model.reward_offset.fill_(table.rewards.mean() if training.fixed_horizon else 0)
        horizon = min(table.times.max().item() + 1, 1 / max(1 - self.settings.discount, 1e-9))
        reward_rms = (table.rewards - model.reward_offset).square().mean().sqrt()
        model.value_scale.fill_(reward_rms * math.sqrt(horizon) or 1)
        model.sparsity.fill_(self.settings.sparsity / math.sqrt(len(training) * horizon))

    def optimisers(self, model: Networks) -> dict[str, nn.Module]:
        return {"critic": model.critics} | ({"actor": model.actor} if model.actor else {})

    def _q_taken(self, model: Networks, critics: nn.Module, x: Tensor, actions: Tensor) -> Tensor:
        if self.spec.continuous:
            return model.q_values(critics, x, actions[:, None])[..., 0]
        return torch.take_along_dim(model.q_values(critics, x), actions[None, :, None], -1)[..., 0]

    @torch.no_grad()
    def _td_targets(self, model: Networks, batch: StepBatch) -> Tensor:
        """Return each critic's Q(lambda) target (K, B). All bootstrap from the policy's action."""
        s, (size, n) = self.settings, batch.rewards.shape
        # These are the next states, and the logged actions there, as B * n rows.
        x, taken = batch.features[:, 1:].flatten(0, 1), batch.actions.roll(-1, 1).flatten(0, 1)
        actions, mu, supported = model.candidates(x)
        if actions is None:
            q_values = model.q_values(model.target_critics, x)
            q_taken = torch.take_along_dim(q_values, taken[None, :, None], -1)
        else:
            both = model.q_values(model.target_critics, x, torch.cat([actions, taken[:, None]], 1))
            q_values, q_taken = both[..., :-1], both[..., -1]
        scores = model.scores(q_values, mu, supported)
        best = scores.masked_fill(~batch.allowed[:, 1:].flatten(0, 1), -torch.inf).argmax(-1)
        values = torch.take_along_dim(q_values, best[None, :, None], -1).view(-1, size, n)
        rewards = (batch.rewards - model.reward_offset) / model.value_scale
        one_step = rewards + s.discount * batch.continues * values  # (K, B, n)
        td_errors = (one_step[..., 1:] - q_taken.view_as(values)[..., :-1]) * batch.logged[:, 1:]
        decay = (s.discount * s.trace) ** torch.arange(1, n, device=x.device)
        return one_step[..., 0] + (td_errors * decay).sum(-1)

    def losses(self, phase: str, model: Networks, batch: StepBatch, hint: Hint | None) -> Losses:
        x = batch.features[:, 0]
        if phase == "actor":
            actions, mu, _ = model.candidates(x)
            q_values = model.q_values(model.critics, x, actions).mean(0)
            return {"actor": -(q_values * mu).sum(-1, keepdim=True)}
        self._bootstrap = self._bootstrap.to(x.device)  # (K, BOOTSTRAP_ROWS)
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
        outputs = model(batch.features[:, 0])
        if not self.spec.continuous:
            outputs = outputs.masked_fill(~batch.allowed[:, 0], -torch.inf).argmax(-1)
        return outputs[:, None], self.losses("critic", model, batch, hint)["critic"]

    def actor(self, model: Any, options: ActorOptions) -> Actor:
        return HistoryActor(model, self.spec, options)


class HistoryActor(Actor):
    """The actor, which updates the history features one step at a time."""

    def outputs(self, state: State, observation: Nest, target: Tensor, noise: Tensor) -> Tensor:
        spec, model = self.spec, self.model
        assert isinstance(model, Networks)
        current = flat(spec.spaces.observation, observation)
        past = model.features.initial(current)
        if "history" in state:  # An export has this key even at the first step.
            last = state["actions"][:, 0]
            last = last if spec.continuous else flat(spec.spaces.action, last)
            after = model.features.advance(state["history"], state["observed"], last)
            started = state["steps"] > 1
            past = mapped(lambda x: x * started.view(-1, *[1] * (x.ndim - 1)), after)
        state["actions"] = self.placeholder_action(target)[:, None]
        state |= {"history": past, "observed": current}
        return model(model.features(past, current).clamp(model.low, model.high))
