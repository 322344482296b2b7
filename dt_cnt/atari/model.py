"""The Decision Transformer, and without its return token, behaviour cloning."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.atari.encoder import FrameEncoder
from dt_cnt.atari.settings import ModelSettings
from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import apply_recipe
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.nn.transformer import Layout, Transformer, gpt_linear


class DecisionTransformer(nn.Module):
    def __init__(
        self, settings: ModelSettings, cnt: Recipe, num_actions: int, max_timestep: int
    ) -> None:
        super().__init__()
        self.settings, self.noise, self.num_actions = settings, cnt.noise, num_actions
        width = settings.width
        self.encoder = FrameEncoder(settings.channels, width, settings.frames == "standardised")
        self.return_layer = nn.Linear(1, width) if settings.policy == "dt" else None
        self.action_table = nn.Parameter(torch.randn(num_actions, width) * 0.02)
        self.tokens_per_step = 3 if settings.policy == "dt" else 2
        self.slots = nn.Parameter(torch.zeros(self.tokens_per_step * settings.context, width))
        self.times = nn.Parameter(torch.zeros(max_timestep + 1 if settings.timesteps else 1, width))
        layout = Layout(width, settings.layers, settings.heads, 4 * width, settings.dropout)
        self.transformer = Transformer(layout, 2 * cnt.width if cnt.conditional else 0)
        self.head = gpt_linear(width, num_actions, bias=False)
        # Drawn last, so that one seed starts all methods from the same shared weights.
        self.hint_embedding = embedding_for(cnt, num_actions) if cnt.conditional else None
        apply_recipe(self, cnt)

    def forward(
        self,
        returns_to_go: Tensor,
        states: Tensor,
        actions: Tensor,
        first_step: Tensor,
        hint: Hint | None = None,
    ) -> Tensor:
        """Return logits (B, K, actions) for the fields of a `Batch`. No hint means pure noise.

        Padding follows the real steps, so causal attention already hides it from them.
        """
        x, e = self.tokens(returns_to_go, self.encoder(states), actions, first_step), None
        if self.hint_embedding is not None:
            shape = (*actions.shape, self.num_actions)
            # (B, K, E): a step's tokens get its own hint and no other.
            e = self.hint_embedding(*(hint or pure_noise(shape, self.noise, device=x.device)))
        state_rows = slice(self.tokens_per_step - 2, None, self.tokens_per_step)
        return self.head(self.transformer(x, e, state_rows, e))

    def tokens(
        self, returns_to_go: Tensor, features: Tensor, actions: Tensor, first_step: Tensor
    ) -> Tensor:
        """Return tokens (B, 3K, width), from the encoder's features (B, K, width)."""
        tokens = [features, F.embedding(actions, self.action_table)]
        if self.return_layer is not None:
            if self.settings.returns == "log":
                returns_to_go = returns_to_go.sign() * returns_to_go.abs().log1p()
            tokens.insert(0, self.return_layer(returns_to_go.unsqueeze(-1)))
        x = torch.stack(tokens, dim=2).flatten(1, 2).tanh()
        time = F.embedding(first_step.clamp(max=len(self.times) - 1), self.times)
        return x + self.slots[: x.shape[1]] + time.unsqueeze(1)
