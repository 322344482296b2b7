"""--critic: an actor-critic over action chunks, regularised by behaviour cloning as in TD3+BC.

    actor loss  = bc_weight * BC loss - Q(s, actor(s)) / mean |Q|
    TD target   = the next H discounted rewards + discount^H Q'(s', actor(s'))
    critic loss = (Q(s, the next H actions) - TD target)^2

The critic values a whole chunk, so its H-step target needs no off-policy correction. With CNT, the
actor loss applies at every noise level. docs/critic.md gives the reasons and the results.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos import timescales
from dt_cnt.algos.actor import Actor, ActorOptions
from dt_cnt.algos.base import Losses
from dt_cnt.algos.chunked import ChunkActor, ChunkedDt, Window, chunk_outputs
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.data.chunk_transitions import ChunkTransitionBatch, ChunkTransitions
from dt_cnt.data.chunks import ChunkBatch
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.data.store import Store
from dt_cnt.errors import DivergedError, UserError
from dt_cnt.models.critics import Critics, follow, frozen_copy
from dt_cnt.models.spec import Spec
from dt_cnt.settings.common import Section

MAX_VALUE = 10  # rewards are scaled so that max |r| / (1 - discount) equals this
DISCRETE_BC_WEIGHT, CONTINUOUS_BC_WEIGHT = 0.05, 0.025  # the second is for one action dimension
OOD_SHARE, OOD_STDS = 0.25, 2.0  # out-of-distribution states: their share of a batch, and distance
CHECK_EVERY = 500  # updates between checks that the critic has not diverged


class CriticSettings(Section):
    # The weight of the behaviour-cloning loss in the actor's loss. Unset, it is 0.05 for discrete
    # actions, and otherwise grows with the number of action dimensions.
    bc_weight: float | None = Field(default=None, ge=0)
    # The discount for one step. Unset, it follows from `reach` and `most_targets`.
    discount: float | None = Field(default=None, ge=0, lt=1)
    # The horizon 1 / (1 - discount) of an unset discount, as a share of an episode's length.
    reach: float = Field(default=0.25, ge=0.1)
    # The most chunks that this horizon may span, since the errors of successive TD targets add up.
    most_targets: int = Field(default=100, ge=2)
    # With chunks of under 4 steps, an unset behaviour-cloning weight grows with this power of the
    # number of action dimensions. With longer chunks the power is 2.
    short_power: float = Field(default=2.5, ge=0, le=4)
    # An unset chunk lasts until the state has moved by this many standard deviations.
    chunk_change: float = Field(default=0.5, gt=0)
    # An unset chunk that would be shorter than this becomes a single action.
    shortest_chunk: int = Field(default=4, ge=1)
    # Keep an unset chunk no longer than the data's actions take to react to a sudden change.
    reacts: bool = True
    # The weight of the loss that gives out-of-distribution states the lowest possible value.
    ood_weight: float = Field(default=0.005, ge=0)
    # How a TD target combines the critics: 0 takes their mean and 1 their minimum. Unset, it is 0
    # with chunks of 4 steps or more, and otherwise 1.
    q_aggregation: float | None = Field(default=None, ge=0, le=1)
    critics: int = Field(default=2, ge=1, le=100)  # The number of critics in the ensemble.
    layers: int = Field(default=2, ge=1, le=96)  # The number of hidden layers in each critic.
    # The rate of the target networks' soft update. Unset, it is 0.16 for continuous chunks of under
    # 4 steps, and otherwise 0.08.
    target_rate: float | None = Field(default=None, gt=0, le=1)
    # The standard deviation of the noise on the next chunk in a TD target (target smoothing).
    noise: float = Field(default=0.1, ge=0)
    # The weight of the actor's Q term rises linearly from 0 over this many updates.
    ramp: int = Field(default=2400, ge=1)
    # How many chunks a sampling policy draws at each decision. It takes the one with the highest Q.
    candidates: int = Field(default=16, ge=1, le=1024)
    clip_rewards: bool = False  # Clip rewards to between -1 and 1 for the critics.


def defaults_from_data(
    s: CriticSettings, store: Store, episode_steps: int | None, chunk: int
) -> dict[str, Any]:
    """Return values for the settings that are unset. These rules were found by experiment."""
    action = store.spaces.action
    if not chunk and not action.n:
        chunk = timescales.steps_to_move(store, s.chunk_change)
        chunk = timescales.steps_to_react(store, chunk) if s.reacts else chunk
        chunk = chunk if chunk >= s.shortest_chunk else 1
    chunk, length = chunk or 1, np.clip(episode_steps or store.lengths.max(), 20, 1000)
    # With short chunks a reward passes through many more TD targets, whose errors add up. So the
    # actor stays nearer to the data, and the targets are more pessimistic and move faster.
    short = chunk < timescales.LONG_CHUNK
    # The more dimensions an action has, the smaller the share of all actions that the data tries.
    bc_weight = CONTINUOUS_BC_WEIGHT * action.size ** (s.short_power if short else 2)
    return {
        "chunk": chunk,
        "discount": float(1 - 1 / min(s.reach * length, s.most_targets * chunk)),
        "bc_weight": DISCRETE_BC_WEIGHT if action.n else bc_weight,
        "q_aggregation": 1.0 if short else 0.0,
        "target_rate": 0.16 if short and not action.n else 0.08,
        "sample_steps": 1 if short else 3,  # sampling single actions only brings back data noise
    }


class Networks(nn.Module):
    updates: Tensor
    mean_value: Tensor  # the critics' mean Q on the last batch
    offsets: Tensor  # fixed noise, which turns one draw of noise into one for each candidate

    def __init__(self, spec: Spec, policy: nn.Module) -> None:
        super().__init__()
        sizes = spec.model.model_copy(update={"layers": spec.settings.layers})
        self.policy = policy
        self.critics = Critics(replace(spec, model=sizes), spec.settings.critics, norm=True)
        self.target_critics = frozen_copy(self.critics)
        self.register_buffer("updates", torch.zeros(()))
        self.register_buffer("mean_value", torch.zeros(()))
        self.register_buffer("offsets", torch.randn(spec.settings.candidates, spec.hint_size))


class ActorCritic(ChunkedDt):
    Settings = CriticSettings
    takes_models = has_default_target = False

    def __init__(self, spec: Spec, loss: Any = None) -> None:
        super().__init__(spec, loss)
        if spec.model.guess or (spec.model.chunk > 1 and not spec.continuous):
            raise UserError(
                "--critic cannot use model.guess, and takes chunks of continuous actions only."
            )
        clip = self.settings.clip_rewards
        rewards = np.clip(spec.reward_range, -1, 1) if clip else spec.reward_range
        largest = float(np.abs(rewards).max()) or 1
        self.reward_scale = MAX_VALUE * (1 - self.settings.discount) / largest
        self.min_q = MAX_VALUE * min(float(rewards[0]), 0) / largest
        self.max_q = MAX_VALUE * max(float(rewards[1]), 0) / largest
        self.has_vectors = bool(timescales.vector_paths(spec.spaces))

    @classmethod
    def infer_from_data(
        cls, settings: Any, store: Store, steps: int | None, chunk: int
    ) -> dict[str, Any]:
        return defaults_from_data(settings, store, steps, chunk)

    def build(self) -> nn.Module:
        return Networks(self.spec, super().build())

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> ChunkTransitions:
        s, model = self.settings, self.spec.model
        return ChunkTransitions(
            store, model.context, episodes, model.chunk, s.discount, s.clip_rewards, **options
        )

    def fit(self, model: nn.Module, batches: Any) -> None:
        if self.has_vectors:
            pairs = [[_without_images(window) for window in batch[:2]] for batch in batches]
            super().fit(model, (now for now, _ in pairs))
            states = [(newest(now.states), newest(later.states)) for now, later in pairs]
            timescales.scale_fourier_features(model, self.spec, states)

    def optimisers(self, model: Networks) -> dict[str, nn.Module]:
        return {"critic": model.critics, "actor": model.policy}

    def phases(self, update: int) -> list[str]:
        return ["critic"] if update % 2 else ["critic", "actor"]  # delayed actor updates

    def losses(self, phase: str, model: Any, batch: Any, hint: Hint | None) -> Losses:
        if phase == "actor":
            return self._actor_losses(model, batch.now, hint)
        return self._critic_losses(model, batch.now, self._td_target(model, batch, hint))

    def _q_value(self, critics: Critics, states: Nest, outputs: Tensor) -> Tensor:
        """Return each critic's Q (critics, B) of the policy's outputs (B, H, ...)."""
        if self.spec.continuous:
            return critics(newest(states), self.spec.target.choose(outputs).clamp(-1, 1).flatten(1))
        probabilities = self.spec.masked(outputs[:, 0], newest(states)).softmax(-1)
        return (critics.of_each(newest(states)) * probabilities).sum(-1)

    def _actor_losses(self, model: Any, now: ChunkBatch, hint: Hint | None) -> Losses:
        s, spec, chunks = self.settings, self.spec, now.targets[:, 0]
        states = self.jittered(now.states) if spec.model.input_noise else now.states
        outputs = chunk_outputs(model.policy, spec, (now[0], states, now[2], now[3]), hint)
        outputs = spec.masked(outputs, mapped(lambda steps: steps[:, -1:], now.states))
        bc_loss = self.loss(outputs.flatten(0, 1), chunks.flatten(0, 1)).view(len(chunks), -1)
        q = self._q_value(model.critics, now.states, outputs).mean(0)
        q_weight = (model.updates / s.ramp).clamp(max=1) / (q.detach().abs().mean() + 1e-6)
        return {"cloning": s.bc_weight * bc_loss.mean(1, True), "actor": -q_weight * q[:, None]}

    @torch.no_grad()
    def _td_target(self, model: Any, batch: ChunkTransitionBatch, hint: Hint | None) -> Tensor:
        s, spec = self.settings, self.spec
        no_hint = hint and pure_noise(hint.y.shape, spec.cnt.noise, device=hint.y.device)
        outputs = chunk_outputs(model.policy, spec, batch.later[:4], no_hint)
        if spec.continuous:
            noise = (s.noise * torch.randn_like(outputs)).clamp(-2.5 * s.noise, 2.5 * s.noise)
            outputs = outputs.clamp(-1, 1) + noise
        else:
            outputs = outputs * 1e4  # the softmax then picks the greedy action, as a rollout does
        qs = self._q_value(model.target_critics, batch.later.states, outputs)
        next_q = qs.mean(0).lerp(qs.amin(0), s.q_aggregation).clamp(self.min_q, self.max_q)
        return self.reward_scale * batch.rewards[:, 0] + batch.discounts[:, 0] * next_q

    def _critic_losses(self, model: Any, now: ChunkBatch, td_target: Tensor) -> Losses:
        """Add to the TD loss a term that gives out-of-distribution (OOD) states the lowest value.

        Its weight is so small that it matters only where there is no data. Without it, the critics
        can invent high values there, and the policy goes and stays at the highest.
        """
        s, spec, size = self.settings, self.spec, len(td_target)
        states, chunks = now.states, now.targets[:, 0].flatten(1)
        ood_count = math.ceil(OOD_SHARE * size) if s.ood_weight and self.has_vectors else 0
        if ood_count:
            some = mapped(lambda steps: steps[:ood_count], states)
            ood_states = self.displaced(some, td_target.new_full((ood_count,), OOD_STDS))
            states = mapped(lambda *both: torch.cat(both), states, ood_states)
            chunks = torch.cat([chunks, chunks[:ood_count]])
        qs = model.critics(newest(states), chunks if spec.continuous else chunks[:, 0])
        if model.training:
            model.mean_value.copy_(qs[:, :size].detach().mean())
        errors = (qs - F.pad(td_target, (0, ood_count), value=self.min_q)).square().sum(0)[:, None]
        if not ood_count:
            return {"critic": errors}
        # The term's bias adds up over the TD targets within the horizon, so divide by their number.
        weight = s.ood_weight * (1 - s.discount**spec.model.chunk)
        return {"critic": errors[:size], "ood": (weight * errors[size:].mean()).expand(size, 1)}

    def after_update(self, model: Networks, update: int) -> None:
        model.updates += 1
        if "actor" in self.phases(update):
            follow(model.target_critics, model.critics, self.settings.target_rate)
        if (update + 1) % CHECK_EVERY == 0:
            q, scale = model.mean_value.item(), self.reward_scale
            if not self.min_q - MAX_VALUE / 2 < q < self.max_q + MAX_VALUE / 2:
                raise DivergedError(
                    f"By update {update + 1:,} the critic's mean Q is {q / scale:.4g}, but the "
                    f"rewards allow only {self.min_q / scale:.4g} to {self.max_q / scale:.4g}. "
                    "Try a lower optim.lr in a new run."
                )

    def held_out(self, model: Any, batch: Any, hint: Hint | None) -> tuple[Tensor, Tensor]:
        return self.predict(model.policy, batch.now, hint)

    def check(self, model: nn.Module, batch: Any) -> None:
        """There is nothing to check, since the policy network is always a built-in one."""

    def actor(self, model: Any, options: ActorOptions) -> Actor:
        return BestOfNActor(model, self.spec, options)


class BestOfNActor(ChunkActor):
    """Samples several chunks, and carries out the one with the highest Q."""

    def __init__(self, model: Networks, spec: Spec, options: ActorOptions) -> None:
        super().__init__(model.policy, spec, options)
        self.networks = model

    def plan(self, window: Window, noise: Tensor) -> Tensor:
        episodes, count = len(noise), len(offsets := self.networks.offsets)
        if self.options.sample_steps == 1 or count == 1:
            return super().plan(window, noise)
        copies: Any = [mapped(lambda x: x.repeat_interleave(count, 0), part) for part in window]
        chunks = super().plan(copies, (noise[:, None] + offsets[:, None]).flatten(0, 1) / 2**0.5)
        q = self.networks.critics(newest(copies[1]), chunks.clamp(-1, 1).flatten(1)).amin(0)
        first_candidates = count * torch.arange(episodes, device=noise.device)
        return chunks[first_candidates + q.view(episodes, count).argmax(1)]


def newest(states: Nest) -> Nest:
    return mapped(lambda steps: steps[:, -1], states)


def _without_images(window: ChunkBatch) -> ChunkBatch:
    def emptied(steps: Tensor) -> Tensor:
        return steps[:, :, :0].clone() if steps.dtype == torch.uint8 else steps

    return window._replace(states=mapped(emptied, window.states))
