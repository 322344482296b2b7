"""A residual MLP that predicts action chunks, and a linear prior for any chunked model."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import ConditionalLayerNorm, Modulation, apply_recipe
from dt_cnt.data import units
from dt_cnt.data.spaces import Nest, leaves
from dt_cnt.models import linear_prior
from dt_cnt.models.encoders import Standardise
from dt_cnt.models.gpt import ACTIVATIONS
from dt_cnt.models.spec import Spec


class StateFeatures(nn.Module):
    """The newest step's vectors and the window's step-to-step differences, standardised."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        spaces = dict(leaves(spec.spaces.observation.nest))
        self.paths = [path for path, space in spaces.items() if space.kind == "vector"]
        sizes = [math.prod(spaces[path].model_shape) for path in self.paths]
        self.part_sizes = [size for size in sizes for _ in range(size)] * spec.model.context
        self.size = len(self.part_sizes)
        self.standardise = Standardise((self.size,), None)

    def raw(self, states: Nest) -> Tensor:
        parts = dict(leaves(states))
        first = next(iter(parts.values()))
        vectors = [parts[path].reshape(*first.shape[:2], -1) for path in self.paths]
        x = torch.cat(vectors, -1) if vectors else first.new_zeros(*first.shape[:2], 0).float()
        return torch.cat([x[:, -1:], x[:, 1:] - x[:, :-1]], 1).flatten(1)

    def fit(self, raw: Tensor) -> None:
        self.standardise = Standardise((), units.moments(raw)).to(raw.device)

    def forward(self, states: Nest) -> Tensor:
        return self.standardise(self.raw(states))


class LinearPrior(nn.Module):
    """A ridge regression from the state to the chunk. The network learns the residual.

    Where an action is a position to move to, it is mostly explained by the current position. With
    that part removed, the hint's noise is on the scale of the part that matters.
    """

    weight: Tensor
    bias: Tensor
    spread: Tensor  # the residual's std, under the name that saved models use

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.motion, shape = StateFeatures(spec), (spec.model.chunk, spec.num_actions)
        self.register_buffer("weight", torch.zeros(self.motion.size, math.prod(shape)))
        self.register_buffer("bias", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(shape))

    def fit(self, raw: Tensor, chunks: Tensor) -> None:
        x, self.bias = self.motion.standardise(raw).double(), chunks.mean(0)
        y = (chunks - self.bias).flatten(1).double()
        weight, residual_std = linear_prior.fit(x, y, x.new_tensor(self.motion.part_sizes))
        self.weight = weight.float().contiguous()
        self.spread = residual_std.float().clamp(min=1e-3).view_as(self.bias)

    def forward(self, states: Nest) -> Tensor:
        return (self.motion(states) @ self.weight).unflatten(1, self.bias.shape) + self.bias


@torch.no_grad()
def fit_to_data(model: nn.Module, samples: Iterable[tuple[Nest, Tensor]]) -> None:
    """Fit the input scales and the linear prior to states (B, K, ...) and chunks (B, H, A)."""
    if readers := [part for part in model.modules() if isinstance(part, StateFeatures)]:
        pairs = [(readers[0].raw(states), chunks) for states, chunks in samples]
        raw, chunks = (torch.cat(column) for column in zip(*pairs, strict=True))
        for reader in readers if raw.numel() else ():
            reader.fit(raw)
        for prior in (part for part in model.modules() if isinstance(part, LinearPrior)):
            prior.fit(raw, chunks)


class Block(nn.Module):
    def __init__(self, spec: Spec, embedding_size: int) -> None:
        super().__init__()
        s = spec.model
        self.norm = ConditionalLayerNorm(s.width, embedding_size)
        self.inner, self.outer = nn.Linear(s.width, s.width), nn.Linear(s.width, s.width)
        self.activation, self.dropout = ACTIVATIONS[s.activation], nn.Dropout(s.dropout)

    def forward(self, x: Tensor, e: Tensor | None) -> Tensor:
        return x + self.outer(self.dropout(self.activation(self.inner(self.norm(x, e)))))


class Mlp(nn.Module):
    """It takes the Decision Transformer's arguments, and predicts for the newest step only.

    It reads no past action, so it cannot learn simply to repeat its last one.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        s, cnt, self.hint_size = spec.model, spec.cnt, spec.hint_size
        self.motion, self.noise = StateFeatures(spec), cnt.noise
        self.motion_layer = nn.Linear(self.motion.size, s.width) if self.motion.size else None
        plain = all(space.kind == "vector" for _, space in leaves(spec.spaces.observation.nest))
        self.encoder = None if plain and not (spec.own_encoder or s.fourier) else spec.encoder()
        self.feature_layer = self.encoder and nn.Linear(s.context * s.width, s.width)
        self.return_layer = None
        if s.algorithm.reads_target:
            self.return_layer = nn.Sequential(spec.standardiser("returns"), nn.Linear(1, s.width))
        size = 2 * cnt.width if cnt.conditional else 0
        self.blocks = nn.ModuleList(Block(spec, size) for _ in range(s.layers))
        self.norm = ConditionalLayerNorm(s.width, size)
        self.head = nn.Linear(s.width, spec.num_outputs)
        self.hint_embedding = embedding_for(cnt, self.hint_size) if size else None
        # A chunk's detail would not fit through the embedding, so the input reads it directly.
        self.hint_input = Modulation(self.hint_size, s.width) if size else None
        apply_recipe(self, cnt)

    def forward(
        self,
        returns_to_go: Tensor,
        states: Nest,
        actions: Tensor,
        first_step: Tensor,
        hint: Hint | None = None,
    ) -> Tensor:
        """Return outputs (B, 1, ...)."""
        parts, e = [], None
        if self.motion_layer is not None:
            parts.append(self.motion_layer(self.motion(states)))
        if self.encoder is not None and self.feature_layer is not None:
            parts.append(self.feature_layer(self.encoder(states).relu().flatten(1)))
        if self.return_layer is not None:
            parts.append(self.return_layer(returns_to_go[:, -1:]))
        x = sum(parts[1:], parts[0]).unsqueeze(1)  # (B, 1, width)
        if self.hint_embedding is not None and self.hint_input is not None:
            t, y = hint or pure_noise((len(x), 1, self.hint_size), self.noise, device=x.device)
            t, y = t[:, -1:], y[:, -1:]
            scale, shift = self.hint_input(self.hint_embedding.gated(t, y), None, None)
            x, e = x * scale + shift, self.hint_embedding(t, y)
        for block in self.blocks:
            x = block(x, e)
        return self.head(self.norm(x, e))
