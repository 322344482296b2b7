"""The Decision Transformer, and without its return token, behaviour cloning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos import leaks
from dt_cnt.algos.actor import Actor, PlayOptions
from dt_cnt.algos.base import Algorithm, Losses
from dt_cnt.algos.window_actor import WindowActor, called
from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import apply_recipe
from dt_cnt.data.spaces import Nest
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Batch, Windows
from dt_cnt.errors import UserError
from dt_cnt.models.gpt import ACTIVATIONS, KVCache, Layout, Rows, Transformer, gpt_linear
from dt_cnt.models.spec import Spec

RETURN_SCALE = 1000  # the Decision Transformer's, on MuJoCo


class DecisionTransformer(nn.Module):
    """To change it, subclass it, and name the subclass with --model."""

    last_time: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.settings, self.noise, self.hint_size = spec.model, spec.cnt.noise, spec.hint_size
        self.num_actions = spec.num_actions
        s, cnt, width = spec.model, spec.cnt, spec.model.width
        self.encoder = spec.encoder()
        self.return_layer = None if s.policy in ("bc", "critic") else nn.Linear(1, width)
        self.standardise = spec.standardiser("returns") if s.returns == "standardised" else None
        spread = 0.5 if spec.continuous else 0.02
        self.action_table = nn.Parameter(torch.randn(spec.num_actions, width) * spread)
        self.tokens_per_step = 2 if self.return_layer is None else 3
        slots = self.tokens_per_step * s.context if s.tokens == "atari" else 0
        self.slots = nn.Parameter(torch.zeros(slots, width)) if slots else None
        table = s.timesteps and s.clock == "table"
        self.times = nn.Parameter(torch.zeros(spec.max_timestep + 1 if table else 1, width))
        if table and s.tokens == "mujoco":
            nn.init.normal_(self.times)
        if s.timesteps and not table:
            self.register_buffer("last_time", torch.tensor(float(max(spec.max_timestep, 1))))
        self.token_norm = nn.LayerNorm(width) if s.tokens == "mujoco" else None
        sizes = width, s.layers, s.heads, 4 * width, s.dropout
        layout = Layout(*sizes, activation=ACTIVATIONS[s.activation], fast=spec.fast)
        self.transformer = Transformer(layout, 2 * cnt.width if cnt.conditional else 0)
        self.head = gpt_linear(width, spec.num_outputs, bias=spec.continuous)
        # Drawn last, so that one seed starts all methods from the same shared weights.
        self.hint_embedding = embedding_for(cnt, spec.hint_size) if cnt.conditional else None
        apply_recipe(self, cnt)

    def forward(
        self,
        returns_to_go: Tensor,
        states: Nest,
        actions: Tensor,
        first_step: Tensor,
        hint: Hint | None = None,
    ) -> Tensor:
        """Return logits (B, K, actions) for the fields of a `Batch`. No hint means pure noise.

        Padding follows the real steps, so causal attention already hides it from them. Play calls
        these two parts itself, so put an edit in them, or in a subclass's `forward`.
        """
        return self.decide(returns_to_go, self.encoder(states), actions, first_step, hint)

    def tokens(
        self, returns_to_go: Tensor, features: Tensor, actions: Tensor, first_step: Tensor
    ) -> Tensor:
        """Return tokens (B, 3K, width), from the encoder's features (B, K, width)."""
        table = self.action_table
        tokens = [features, actions @ table if actions.ndim == 3 else F.embedding(actions, table)]
        if self.return_layer is not None:
            tokens.insert(0, self.return_layer(self._scaled(returns_to_go).unsqueeze(-1)))
        x = torch.stack(tokens, dim=2)  # (B, K, 3, width)
        if self.token_norm is not None:  # each step has its own time
            steps = first_step[:, None] + torch.arange(x.shape[1], device=x.device)
            return self.token_norm(x + self._time(steps).unsqueeze(2)).flatten(1, 2)
        assert self.slots is not None
        x = x.flatten(1, 2).tanh()
        return x + self.slots[: x.shape[1]] + self._time(first_step).unsqueeze(1)

    def _time(self, steps: Tensor) -> Tensor:
        """Return a vector (..., width) for each episode time. Past the data's last, time stops."""
        if self.settings.timesteps and self.settings.clock == "line":
            return (4 * (steps / self.last_time).clamp(max=1) - 2).unsqueeze(-1) * self.times[0]
        return F.embedding(steps.clamp(max=len(self.times) - 1), self.times)

    def _scaled(self, returns: Tensor) -> Tensor:
        if self.standardise is not None:
            return self.standardise(returns)
        if self.settings.returns == "log":
            return returns.sign() * returns.abs().log1p()
        return returns / RETURN_SCALE if self.settings.returns == "thousands" else returns

    def decide(
        self,
        returns_to_go: Tensor,
        features: Tensor,
        actions: Tensor,
        first_step: Tensor,
        hint: Hint | None = None,
        step: Tensor | None = None,
        memory: KVCache | None = None,
    ) -> Tensor:
        """Do all that follows the encoder. Play asks for the logits of one `step` (1,) alone."""
        x, e = self.tokens(returns_to_go, features, actions, first_step), None
        if self.hint_embedding is not None:
            shape = (*returns_to_go.shape, self.hint_size)
            # (B, K, E): a step's tokens get its own hint and no other.
            e = self.hint_embedding(*(hint or pure_noise(shape, self.noise, device=x.device)))
        n = self.tokens_per_step  # an action is read off the state's token, a step's last but one
        rows: Rows = slice(n - 2, None, n) if step is None else n * step + n - 2
        if memory is not None and step is not None:
            memory.places = n * step + torch.arange(n, device=x.device)
            memory.tokens = x[:, memory.places]
        rows_e = e if e is None or step is None else e[:, step]
        return self.head(self.transformer(x, e, rows, rows_e, memory))

    def decide_again(self, hint: Hint, memory: KVCache) -> Tensor:
        """Return that step's outputs under another hint. The earlier steps come from `memory`."""
        assert self.hint_embedding is not None
        e = self.hint_embedding(*hint)
        return self.head(self.transformer(memory.tokens, e, slice(-2, -1), e, memory))


def in_two_parts(model: nn.Module) -> bool:
    """Say whether a call of the model is just `decide` after a stock encoder."""
    if not isinstance(model, DecisionTransformer):
        return False
    stock = all(
        getattr(type(model), name) is getattr(DecisionTransformer, name)
        for name in ("forward", "decide")
    )
    hooked = model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model)
    own_encoder = not type(model.encoder).__module__.startswith(
        ("dt_cnt.", "torch.nn.modules.sparse")
    )
    return stock and not hooked and not own_encoder


class Dt(Algorithm):
    takes_hints = takes_models = True
    usual = {}  # the settings' own defaults are the Decision Transformer's on Atari
    presets = {
        "atari quick": {
            "data.holdout": 0.05,
            "model.context": 8,
            "model.width": 64,
            "model.layers": 2,
            "model.heads": 4,
            "model.channels": (16, 32, 32),
            "model.dropout": 0.0,
            "model.frames": "standardised",
            "model.returns": "log",
            "model.timesteps": False,
            "cnt.width": 16,
            "cnt.scale": 0.2,
            "optim.lr": 1.5e-3,
            "optim.warmup_targets": 25_600,
            "optim.decay_span": 1.0,
            "optim.floor": 0.02,
            "train.steps": 6000,
            "train.batch_size": 16,
            "eval.protocol": "data",
            "eval.clamp_target": True,
        },
        "gym": {"cnt.scale": 0.2, "eval.protocol": "data"},
        # The Decision Transformer's on MuJoCo.
        "gym paper": {
            "data.holdout": 0.0,
            "model.context": 20,
            "model.layers": 3,
            "model.heads": 1,
            "model.activation": "relu",
            "model.tokens": "mujoco",
            "model.returns": "thousands",
            "model.squash": True,
            "optim.lr": 1e-4,
            "optim.betas": (0.9, 0.999),
            "optim.weight_decay": 1e-4,
            "optim.grad_clip": 0.25,
            "optim.warmup_targets": 10_000 * 64 * 20,
            "optim.floor": 1.0,
            "train.steps": 100_000,
            "train.batch_size": 64,
            "eval.episodes": 100,
        },
        "gym quick": {
            "data.holdout": 0.05,
            "model.context": 4,
            "model.width": 64,
            "model.layers": 2,
            "model.heads": 2,
            "model.channels": (16, 32, 32),
            "model.dropout": 0.0,
            "model.returns": "standardised",
            "model.clock": "line",
            "cnt.width": 16,
            "optim.lr": 2e-3,
            "optim.weight_decay": 0.01,
            "optim.warmup_targets": 25_600,
            "optim.decay_span": 1.0,
            "optim.floor": 0.02,
            "train.steps": 3000,
            "train.batch_size": 64,
            "eval.clamp_target": True,
        },
        # For copying demonstrations.
        "gym demos": {
            "data.holdout": 0.05,
            "model.policy": "bc",
            "model.name": "mlp",
            "model.context": 1,
            "model.chunk": 16,
            "model.guess": True,
            "model.input_noise": 0.06,
            "model.layers": 6,
            "model.width": 128,
            "model.activation": "relu",
            "model.channels": (16, 32, 32),
            "model.dropout": 0.15,
            "model.returns": "standardised",
            "cnt.method": "cnt",
            "cnt.width": 32,
            "optim.lr": 2e-3,
            "optim.weight_decay": 0.05,
            "optim.warmup_targets": 200_000,
            "optim.decay_span": 1.0,
            "optim.floor": 0.0,
            "train.steps": 12_000,
            "train.batch_size": 128,
            "train.validate_every": 2000,
            "eval.sample_steps": None,
            "eval.clamp_target": True,
        },
    }

    def build(self) -> nn.Module:
        return DecisionTransformer(self.spec)

    @staticmethod
    def require_episodes(store: Store) -> None:
        if store.shuffled:
            raise UserError(
                f"The rows of {store.path} are shuffled: their next observations are not the rows "
                "that follow. A sequence model needs episodes; an algorithm with a critic does not."
            )

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> Windows:
        self.require_episodes(store)
        return Windows(store, self.spec.model.context, episodes, **options)

    def predict(self, model: nn.Module, batch: Batch, hint: Hint | None) -> tuple[Tensor, Tensor]:
        """Return the likeliest actions, and the losses (B, K)."""
        outputs = self.spec.masked(called(model, self.spec, *batch[:4], hint=hint), batch.states)
        losses = self.loss(outputs.flatten(0, 1), batch.actions.flatten(0, 1))
        return self.spec.target.choose(outputs), losses.view(batch.mask.shape)

    def losses(self, phase: str, model: nn.Module, batch: Batch, hint: Hint | None) -> Losses:
        return {"loss": self.predict(model, batch, hint)[1]}

    def held_out(self, model: nn.Module, batch: Batch, hint: Hint | None) -> tuple[Tensor, Tensor]:
        return self.predict(model, batch, hint)

    def check(self, model: nn.Module, batch: Batch) -> None:
        leaks.check_signature(model, self.spec.cnt)
        leaks.check_leaks(model, self.spec, batch)

    def actor(self, model: nn.Module, options: PlayOptions) -> Actor:
        return WindowActor(model, self.spec, options, in_two_parts(model))
