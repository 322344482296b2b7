"""The Decision Transformer, and without its return token, behaviour cloning."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos.spec import Spec
from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import apply_recipe
from dt_cnt.nn.transformer import Layout, Transformer, gpt_linear


class DecisionTransformer(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        settings, cnt, num_actions = spec.model, spec.cnt, spec.num_actions
        self.settings, self.noise, self.num_actions = settings, cnt.noise, num_actions
        width = settings.width
        self.encoder = spec.encoder()
        self.return_layer = nn.Linear(1, width) if settings.policy == "dt" else None
        self.action_table = nn.Parameter(torch.randn(num_actions, width) * 0.02)
        self.tokens_per_step = 3 if settings.policy == "dt" else 2
        self.slots = nn.Parameter(torch.zeros(self.tokens_per_step * settings.context, width))
        times = spec.max_timestep + 1 if settings.timesteps else 1
        self.times = nn.Parameter(torch.zeros(times, width))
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
        return self.decide(returns_to_go, self.encoder(states), actions, first_step, hint)

    def decide(
        self,
        returns_to_go: Tensor,
        features: Tensor,
        actions: Tensor,
        first_step: Tensor,
        hint: Hint | None = None,
        last: bool = False,
    ) -> Tensor:
        """Do all that follows the encoder. With `last`, return only that step's logits."""
        x, e = self.tokens(returns_to_go, features, actions, first_step), None
        if self.hint_embedding is not None:
            shape = (*actions.shape, self.num_actions)
            # (B, K, E): a step's tokens get its own hint and no other.
            e = self.hint_embedding(*(hint or pure_noise(shape, self.noise, device=x.device)))
        first = actions.shape[1] - 1 if last else 0
        # A step's action is read off its state's token, which is its last but one.
        rows = slice((first + 1) * self.tokens_per_step - 2, None, self.tokens_per_step)
        return self.head(self.transformer(x, e, rows, e[:, -1:] if last and e is not None else e))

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
