"""--critic: a policy that copies the data, and a critic that pushes its every output uphill.

The critic values a state and a whole chunk, so its target spans H steps of reward without bias.
With CNT the push comes at every noise level, where the noisy hint keeps the output near the data.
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
from dt_cnt.algos.actor import Actor, PlayOptions
from dt_cnt.algos.base import Algorithm, Losses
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

LARGEST_VALUE = 10  # rewards are scaled so that this is what the largest would earn for ever
# The weight of copying a choice, and a single value. With n values it is n squared times as much,
# or more in short chunks, since the data then tries ever less of what could be done.
CLONING = 0.05, 0.025
# Drawing plans frees a policy that has come to rest beside its goal. Draws of shorter chunks only
# bring the data's noise back.
SAMPLE_STEPS = 3
STRAY_SHARE, STRAY_SPREADS = 0.25, 2.0  # of a batch; how far from the data
CHECK_EVERY = 500  # updates


def newest(states: Nest) -> Nest:
    return mapped(lambda steps: steps[:, -1], states)


def _without_images(window: ChunkBatch) -> ChunkBatch:
    def emptied(steps: Tensor) -> Tensor:
        return steps[:, :, :0].clone() if steps.dtype == torch.uint8 else steps

    return window._replace(states=mapped(emptied, window.states))


class Networks(nn.Module):
    updates: Tensor
    mean_value: Tensor
    offsets: Tensor  # that turn one draw of noise into a draw for each candidate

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
    class Settings(Section):
        # The weight of copying, beside Q over its mean size. What is unset suits the data.
        cloning: float | None = Field(default=None, ge=0)
        discount: float | None = Field(default=None, ge=0, lt=1)
        reach: float = Field(default=0.25, ge=0.1)  # of an unset discount, in episodes
        most_targets: int = Field(default=100, ge=2)  # within that reach, since their errors add up
        short_power: float = Field(default=2.5, ge=0, le=4)  # of n in CLONING, for short chunks
        # An unset chunk lasts until the state has moved by that many spreads.
        chunk_change: float = Field(default=0.5, gt=0)
        shortest_chunk: int = Field(default=4, ge=1)  # a shorter one becomes single actions
        reacts: bool = True  # an unset chunk is no longer than the data takes to answer a switch
        pessimism: float = Field(default=0.005, ge=0)  # the weight of states that the data lacks
        # Targets take the critics' mean at 0, and their least at 1. Unset: 0 with long chunks, else
        # 1, since errors then add up over many more targets.
        caution: float | None = Field(default=None, ge=0, le=1)
        critics: int = Field(default=2, ge=1, le=100)
        layers: int = Field(default=2, ge=1, le=96)  # of each critic
        # Unset: 0.08, or 0.16 with short continuous chunks, where a value has more targets to pass.
        target_rate: float | None = Field(default=None, gt=0, le=1)
        noise: float = Field(default=0.1, ge=0)  # on the next chunk
        ramp: int = Field(default=2400, ge=1)  # updates over which the critic's say grows
        candidates: int = Field(default=16, ge=1, le=1024)  # that a sampler draws in play
        clip_rewards: bool = False

    takes_models = has_default_target = False
    usual = Algorithm.usual
    presets = {
        "all": {"model.name": "mlp", "model.chunk": 0, "cnt.scale": 0.2, "cnt.width": 16},
        "gym": {"model.fourier": 32, "cnt.gate": True, "eval.sample_steps": None},
        "gym quick": {
            "data.normalise_rewards": True,
            "model.width": 64,
            "model.layers": 1,
            "model.activation": "relu",
            "optim.lr": 2e-3,
            "train.steps": 8000,
            "train.validate_every": 2000,
        },
        "atari": {
            "model.name": "transformer",  # it reads its last action, which the screen shows late
            "model.context": 2,
            "model.layers": 2,
            "model.heads": 4,
            "model.timesteps": False,
            "critic.cloning": 0.5,  # values that are learned from pixels are rough
            "critic.clip_rewards": True,
            "critic.discount": 0.99,
            "critic.layers": 1,
            "critic.reacts": False,  # its chunk is always 1
        },
        "atari quick": {
            "model.width": 64,
            "model.frames": "by-pixel",
            "optim.lr": 2e-3,
            "optim.betas": (0.9, 0.95),
            "optim.weight_decay": 0.5,
            "optim.grad_clip": 1.0,
            "optim.warmup_targets": 38_400,
            "train.batch_size": 48,
            "train.validate_every": 2000,
            "critic.critics": 1,
        },
    }

    @classmethod
    def infer_from_data(
        cls, settings: Any, store: Store, steps: int | None, chunk: int
    ) -> dict[str, Any]:
        action = store.spaces.action
        if not chunk and not action.n:
            chunk = timescales.steps_to_move(store, settings.chunk_change)
            chunk = timescales.steps_to_react(store, chunk) if settings.reacts else chunk
            chunk = chunk if chunk >= settings.shortest_chunk else 1
        chunk, length = chunk or 1, np.clip(steps or store.lengths.max(), 20, 1000)
        long = chunk >= timescales.LONG_CHUNK
        power = 2 if long else settings.short_power
        return {
            "chunk": chunk,
            "discount": float(1 - 1 / min(settings.reach * length, settings.most_targets * chunk)),
            "cloning": CLONING[0] if action.n else CLONING[1] * action.size**power,
            "caution": 0.0 if long else 1.0,
            "target_rate": 0.08 if long or action.n else 0.16,
            "sample_steps": SAMPLE_STEPS if long else 1,
        }

    def __init__(self, spec: Spec, loss: Any = None) -> None:
        super().__init__(spec, loss)
        if spec.model.guess or (spec.model.chunk > 1 and not spec.continuous):
            raise UserError(
                "--critic takes no model.guess, and chunks of continuous actions alone."
            )
        rewards = (
            np.clip(spec.reward_range, -1, 1) if self.settings.clip_rewards else spec.reward_range
        )
        largest = float(np.abs(rewards).max()) or 1
        self.unit = LARGEST_VALUE * (1 - self.settings.discount) / largest
        self.least = LARGEST_VALUE * min(float(rewards[0]), 0) / largest
        self.most = LARGEST_VALUE * max(float(rewards[1]), 0) / largest
        self.has_vectors = bool(timescales.vector_paths(spec.spaces))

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
            timescales.fit_waves(
                model, self.spec, [(newest(a.states), newest(b.states)) for a, b in pairs]
            )

    def optimisers(self, model: Networks) -> dict[str, nn.Module]:
        return {"critic": model.critics, "actor": model.policy}

    def phases(self, update: int) -> list[str]:
        return ["critic"] if update % 2 else ["critic", "actor"]

    def _worth(self, critics: Critics, states: Nest, outputs: Tensor) -> Tensor:
        """Return Q (count, B) of the policy's outputs (B, H, ...)."""
        if self.spec.continuous:
            return critics(newest(states), self.spec.target.choose(outputs).clamp(-1, 1).flatten(1))
        chances = self.spec.masked(outputs[:, 0], newest(states)).softmax(-1)
        return (critics.of_each(newest(states)) * chances).sum(-1)

    def losses(self, phase: str, model: Any, batch: Any, hint: Hint | None) -> Losses:
        if phase == "actor":
            return self._actor_losses(model, batch.now, hint)
        return self._critic_losses(model, batch.now, self._goal(model, batch, hint))

    def _actor_losses(self, model: Any, now: ChunkBatch, hint: Hint | None) -> Losses:
        s, spec, chunks = self.settings, self.spec, now.targets[:, 0]
        seen = self.jittered(now.states) if spec.model.input_noise else now.states
        outputs = chunk_outputs(model.policy, spec, (now[0], seen, now[2], now[3]), hint)
        outputs = spec.masked(outputs, mapped(lambda steps: steps[:, -1:], now.states))
        cloning = self.loss(outputs.flatten(0, 1), chunks.flatten(0, 1)).view(len(chunks), -1)
        value = self._worth(model.critics, now.states, outputs).mean(0)
        say = (model.updates / s.ramp).clamp(max=1) / (value.detach().abs().mean() + 1e-6)
        return {"cloning": s.cloning * cloning.mean(1, True), "actor": -say * value[:, None]}

    @torch.no_grad()
    def _goal(self, model: Any, batch: ChunkTransitionBatch, hint: Hint | None) -> Tensor:
        """Return what each chunk should be worth (B,): its rewards, then the policy's own play."""
        s, spec = self.settings, self.spec
        blank = hint and pure_noise(hint.y.shape, spec.cnt.noise, device=hint.y.device)
        outputs = chunk_outputs(model.policy, spec, batch.later[:4], blank)
        if spec.continuous:
            noise = (s.noise * torch.randn_like(outputs)).clamp(-2.5 * s.noise, 2.5 * s.noise)
            outputs = outputs.clamp(-1, 1) + noise
        else:
            outputs = outputs * 1e4  # the likeliest action, as play takes it
        values = self._worth(model.target_critics, batch.later.states, outputs)
        value = values.mean(0).lerp(values.amin(0), s.caution).clamp(self.least, self.most)
        return self.unit * batch.rewards[:, 0] + batch.discounts[:, 0] * value

    def _critic_losses(self, model: Any, now: ChunkBatch, goal: Tensor) -> Losses:
        """Beside the data's states, the critics see some far around them, as worth the least.

        Their weight is so small that it counts only where there is no data. Otherwise a critic is
        free to make up values there, and the policy goes and parks on the highest.
        """
        s, spec, size = self.settings, self.spec, len(goal)
        states, chunks = now.states, now.targets[:, 0].flatten(1)
        if strays := math.ceil(STRAY_SHARE * size) if s.pessimism and self.has_vectors else 0:
            some = mapped(lambda steps: steps[:strays], states)
            far = self.displaced(some, goal.new_full((strays,), STRAY_SPREADS))
            states = mapped(lambda *both: torch.cat(both), states, far)
            chunks = torch.cat([chunks, chunks[:strays]])
        values = model.critics(newest(states), chunks if spec.continuous else chunks[:, 0])
        if model.training:
            model.mean_value.copy_(values[:, :size].detach().mean())
        errors = (values - F.pad(goal, (0, strays), value=self.least)).square().sum(0)[:, None]
        if not strays:
            return {"critic": errors}
        # A bias adds up over the targets within the discount's reach, so it is shared among them.
        weight = s.pessimism * (1 - s.discount**spec.model.chunk)
        return {"critic": errors[:size], "stray": (weight * errors[size:].mean()).expand(size, 1)}

    def after_update(self, model: Networks, update: int) -> None:
        model.updates += 1
        if "actor" in self.phases(update):
            follow(model.target_critics, model.critics, self.settings.target_rate)
        if (update + 1) % CHECK_EVERY == 0:
            value = model.mean_value.item()
            if not self.least - LARGEST_VALUE / 2 < value < self.most + LARGEST_VALUE / 2:
                raise DivergedError(
                    f"By update {update + 1:,} the critic values the data at "
                    f"{value / self.unit:.4g}, but its rewards allow only "
                    f"{self.least / self.unit:.4g} to {self.most / self.unit:.4g}. "
                    "Try a lower optim.lr in a new run."
                )

    def held_out(self, model: Any, batch: Any, hint: Hint | None) -> tuple[Tensor, Tensor]:
        return self.predict(model.policy, batch.now, hint)

    def check(self, model: nn.Module, batch: Any) -> None:
        pass

    def actor(self, model: Any, options: PlayOptions) -> Actor:
        return BestOfNActor(model, self.spec, options)


class BestOfNActor(ChunkActor):
    """A sampler draws several plans, and carries out the one that the critics like best."""

    def __init__(self, model: Networks, spec: Spec, options: PlayOptions) -> None:
        super().__init__(model.policy, spec, options)
        self.networks = model

    def plan(self, window: Window, noise: Tensor) -> Tensor:
        games, count = len(noise), len(offsets := self.networks.offsets)
        if self.options.sample_steps == 1 or count == 1:
            return super().plan(window, noise)
        many: Any = [mapped(lambda x: x.repeat_interleave(count, 0), part) for part in window]
        noises = (noise[:, None] + offsets[:, None]).flatten(0, 1) / 2**0.5
        plans = super().plan(many, noises)
        values = self.networks.critics(newest(many[1]), plans.clamp(-1, 1).flatten(1)).amin(0)
        best = values.view(games, count).argmax(1) + count * torch.arange(
            games, device=noise.device
        )
        return plans[best]
