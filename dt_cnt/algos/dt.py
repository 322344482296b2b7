"""The Decision Transformer (Chen et al. 2021): its tokens and its loss.

A window of K steps becomes 3K tokens, (return-to-go, state, action) for each step, which go through
a causal GPT (models/gpt.py). The output at each state token predicts that step's action. Behaviour
cloning is the same model without the return token.

With CNT, each step also has a hint: a noisy copy of the action that is to be predicted, and its
noise level. training/batch_loader.py draws it. Its embedding conditions the GPT's LayerNorms.

Shapes: B is the batch size, K the context length in steps and A the number of actions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos import leaks
from dt_cnt.algos.actor import Actor, ActorOptions
from dt_cnt.algos.base import Algorithm, Losses
from dt_cnt.algos.contract import call_model, require_episodes
from dt_cnt.algos.dt_actor import DtActor
from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import apply_recipe
from dt_cnt.data.spaces import Nest
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Batch, Windows
from dt_cnt.models.gpt import ACTIVATIONS, GPT, GPTConfig, gpt_linear
from dt_cnt.models.gpt_speedups import KVCache, Speedups
from dt_cnt.models.spec import Spec

RETURN_SCALE = 1000  # the Decision Transformer paper divides MuJoCo's returns by this


class DecisionTransformer(nn.Module):
    """The network. To change it without editing this file, name a subclass with --model."""

    last_time: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        settings, cnt, width = spec.model, spec.cnt, spec.model.width
        self.settings, self.noise = settings, cnt.noise
        self.num_actions, self.hint_size = spec.num_actions, spec.hint_size

        # The embeddings of states, returns and actions.
        self.encoder = spec.encoder()
        self.return_layer = nn.Linear(1, width) if settings.algorithm.reads_target else None
        standardised = settings.returns == "standardised"
        self.standardise = spec.standardiser("returns") if standardised else None
        std = 0.5 if spec.continuous else 0.02
        self.action_table = nn.Parameter(torch.randn(spec.num_actions, width) * std)
        self.tokens_per_step = 2 if self.return_layer is None else 3

        # The position embeddings: `slots` for the place in the window, `times` for episode time.
        slots = self.tokens_per_step * settings.context if settings.tokens == "atari" else 0
        self.slots = nn.Parameter(torch.zeros(slots, width)) if slots else None
        time_table = settings.timesteps and settings.clock == "table"
        self.times = nn.Parameter(torch.zeros(spec.max_timestep + 1 if time_table else 1, width))
        if time_table and settings.tokens == "mujoco":
            nn.init.normal_(self.times)
        if settings.timesteps and not time_table:
            self.register_buffer("last_time", torch.tensor(float(max(spec.max_timestep, 1))))
        self.token_norm = nn.LayerNorm(width) if settings.tokens == "mujoco" else None

        config = GPTConfig(
            width,
            settings.layers,
            settings.heads,
            hidden=4 * width,
            dropout=settings.dropout,
            activation=ACTIVATIONS[settings.activation],
            fast=spec.fast,
        )
        self.transformer = GPT(config, embedding_size=2 * cnt.width if cnt.conditional else 0)
        self.head = gpt_linear(width, spec.num_outputs, bias=spec.continuous)
        # CNT's weights are drawn last, so that one seed gives every method the same other weights.
        self.hint_embedding = embedding_for(cnt, spec.hint_size) if cnt.conditional else None
        apply_recipe(self, cnt)

    def forward(
        self,
        returns_to_go: Tensor,  # (B, K)
        states: Nest,  # (B, K, ...), or a dict of such tensors
        actions: Tensor,  # (B, K), or (B, K, A) if they are continuous
        first_step: Tensor,  # (B,): the episode time of each window's first step
        hint: Hint | None = None,  # noise levels (B, K), noisy actions (B, K, A); None: pure noise
    ) -> Tensor:
        """Return the logits (B, K, A) of each step's action.

        To change the model, edit `encoder`, `tokens` or `decide`, or override this in a subclass.
        Rollouts bypass this method, so that they encode each frame only once.
        """
        return self.decide(returns_to_go, self.encoder(states), actions, first_step, hint)

    def tokens(
        self, returns_to_go: Tensor, features: Tensor, actions: Tensor, first_step: Tensor
    ) -> Tensor:
        """Return tokens (B, 3K, width), given the states' features (B, K, width)."""
        table, continuous = self.action_table, actions.ndim == 3
        tokens = [features, actions @ table if continuous else F.embedding(actions, table)]
        if self.return_layer is not None:
            tokens.insert(0, self.return_layer(self._scaled(returns_to_go).unsqueeze(-1)))
        x = torch.stack(tokens, dim=2)  # (B, K, 3, width)
        if self.token_norm is not None:  # MuJoCo: each token gets its own timestep's embedding
            steps = first_step[:, None] + torch.arange(x.shape[1], device=x.device)
            return self.token_norm(x + self._time(steps).unsqueeze(2)).flatten(1, 2)
        assert self.slots is not None  # Atari: every token gets that of the window's first timestep
        x = x.flatten(1, 2).tanh()
        return x + self.slots[: x.shape[1]] + self._time(first_step).unsqueeze(1)

    def decide(
        self,
        returns_to_go: Tensor,
        features: Tensor,
        actions: Tensor,
        first_step: Tensor,
        hint: Hint | None = None,
        step: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Return the logits of every step, or in a rollout only those of `step` (1,).

        Padding comes after a window's real steps, so causal attention hides it from them.
        """
        x, e = self.tokens(returns_to_go, features, actions, first_step), None
        if self.hint_embedding is not None:
            shape = (*returns_to_go.shape, self.hint_size)
            # e is (B, K, E), so each step's LayerNorms use that step's hint.
            e = self.hint_embedding(*(hint or pure_noise(shape, self.noise, device=x.device)))
        n = self.tokens_per_step  # the state token is the last but one of each step
        if step is None:
            return self.head(self.transformer(x, e, Speedups(needed=slice(n - 2, None, n))))
        if cache is not None:
            cache.positions = n * step + torch.arange(n, device=x.device)
            cache.tokens = x[:, cache.positions]
        one_state = Speedups(n * step + n - 2, None if e is None else e[:, step], cache)
        return self.head(self.transformer(x, e, one_state))

    def decide_again(self, hint: Hint, cache: KVCache) -> Tensor:
        """Return the outputs of the step that `decide` cached, under another hint."""
        assert self.hint_embedding is not None
        state_token = Speedups(needed=slice(-2, -1), cache=cache)
        return self.head(self.transformer(cache.tokens, self.hint_embedding(*hint), state_token))

    def _time(self, steps: Tensor) -> Tensor:
        """Embed episode times. A time beyond the data's longest episode counts as its last."""
        if self.settings.timesteps and self.settings.clock == "line":
            # Map the time to [-2, 2], and scale one learned vector by it.
            return (4 * (steps / self.last_time).clamp(max=1) - 2).unsqueeze(-1) * self.times[0]
        return F.embedding(steps.clamp(max=len(self.times) - 1), self.times)

    def _scaled(self, returns: Tensor) -> Tensor:
        if self.standardise is not None:
            return self.standardise(returns)
        if self.settings.returns == "log":
            return returns.sign() * returns.abs().log1p()
        return returns / RETURN_SCALE if self.settings.returns == "thousands" else returns

    def resized_weight(self, name: str, old: Tensor) -> Tensor:
        """For --init-from: fit an earlier run's time table to this data's episode lengths."""
        return (
            old[torch.arange(len(self.times)).clamp(max=len(old) - 1)] if name == "times" else old
        )


class Dt(Algorithm):
    """--policy dt: supervised learning of each step's action, in windows of K steps."""

    takes_hints = takes_models = True

    def build(self) -> nn.Module:
        return DecisionTransformer(self.spec)

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> Windows:
        require_episodes(store)
        return Windows(store, self.spec.model.context, episodes, **options)

    def losses(self, phase: str, model: nn.Module, batch: Batch, hint: Hint | None) -> Losses:
        return {"loss": self._logits_and_loss(model, batch, hint)[1]}

    def _logits_and_loss(
        self, model: nn.Module, batch: Batch, hint: Hint | None
    ) -> tuple[Tensor, Tensor]:
        inputs = batch.returns_to_go, batch.states, batch.actions, batch.first_step
        logits = self.spec.masked(call_model(model, self.spec, *inputs, hint=hint), batch.states)
        outputs, actions = logits.flatten(0, 1), batch.actions.flatten(0, 1)
        if self.spec.continuous or self.has_loss_plugin:
            loss = self.loss(outputs, actions)  # the squared error in cnt/targets.py, or --loss
        else:
            loss = F.cross_entropy(outputs, actions, reduction="none")
        return logits, loss.view(batch.mask.shape)  # (B, K); the trainer leaves out the padding

    def held_out(self, model: nn.Module, batch: Batch, hint: Hint | None) -> tuple[Tensor, Tensor]:
        logits, loss = self._logits_and_loss(model, batch, hint)
        return self.spec.target.choose(logits), loss

    def check(self, model: nn.Module, batch: Batch) -> None:
        leaks.check_signature(model, self.spec.cnt)
        leaks.check_leaks(model, self.spec, batch)

    def actor(self, model: nn.Module, options: ActorOptions) -> Actor:
        return DtActor(model, self.spec, options, cache_features=_is_encoder_then_decide(model))


class Bc(Dt):
    """--policy bc: behaviour cloning, which is the same without the return token."""

    needs_rewards = False


def _is_encoder_then_decide(model: nn.Module) -> bool:
    """Say whether calling the model does no more than `decide` after a built-in encoder."""
    if not isinstance(model, DecisionTransformer):
        return False
    overridden = any(
        getattr(type(model), name) is not getattr(DecisionTransformer, name)
        for name in ("forward", "decide")
    )
    hooked = model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model)
    built_in = type(model.encoder).__module__.startswith(("dt_cnt.", "torch.nn.modules.sparse"))
    return built_in and not overridden and not hooked
