"""The Decision Transformer, and without its return token, behaviour cloning."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos.spec import Spec
from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import apply_recipe
from dt_cnt.data.spaces import Nest
from dt_cnt.nn.transformer import ACTIVATIONS, Layout, Memory, Rows, Transformer, gpt_linear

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
        memory: Memory | None = None,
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

    def decide_again(self, hint: Hint, memory: Memory) -> Tensor:
        """Return that step's outputs under another hint. The earlier steps come from `memory`."""
        assert self.hint_embedding is not None
        e = self.hint_embedding(*hint)
        return self.head(self.transformer(memory.tokens, e, slice(-2, -1), e, memory))
