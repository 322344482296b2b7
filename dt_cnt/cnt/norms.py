"""Normalisation layers that are conditioned on the hint's embedding e:

out = norm(x) * (gamma + W_s e) + (beta + W_b e), where gamma and beta are the usual affine weights.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.recipe import Recipe


class Modulation(nn.Module):
    """W_s and W_b of one layer, stacked in one matrix (2 * C, E). `shift=False` leaves W_b out.

    They start at zero and draw no random numbers, so a conditional network starts out equal to the
    baseline that is built from the same seed.
    """

    unread = 0  # the number of leading values of e that this layer ignores; see apply_recipe

    def __init__(self, embedding_size: int, channels: int, shift: bool = True) -> None:
        super().__init__()
        self.shift = shift
        self.weight = nn.Parameter(torch.zeros((1 + shift) * channels, embedding_size))

    def forward(
        self, e: Tensor, gamma: Tensor | None, beta: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return scale = gamma + W_s e and shift = beta + W_b e, each (..., C), for e (..., E)."""
        projected = F.linear(e[..., self.unread :] if self.unread else e, self.weight)
        scale, shift = projected.chunk(2, dim=-1) if self.shift else (projected, None)
        if shift is not None and beta is not None:
            shift = shift + beta
        return scale + (1 if gamma is None else gamma), shift


class ConditionalScaleShift(nn.Module):
    """Scale and shift the channels of x (B, C, ...) by embeddings e (B, E), without normalising.

    Its subclasses add the normalisation. With `embedding_size` 0, each is the ordinary layer.
    """

    def __init__(self, channels: int, embedding_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))  # gamma
        self.bias = nn.Parameter(torch.zeros(channels))  # beta
        self.modulation = Modulation(embedding_size, channels) if embedding_size else None

    def forward(self, x: Tensor, e: Tensor | None = None) -> Tensor:
        if self.modulation is None:
            return self._normalise(x, self.weight, self.bias)
        if e is None:
            raise ValueError("a conditional layer needs an embedding")
        # CNT's conditioning: out = norm(x) * (gamma + W_s e) + (beta + W_b e).
        scale, shift = self.modulation(e, self.weight, self.bias)
        return self._modulate(self._normalise(x, None, None), scale, shift)

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return x if weight is None or bias is None else modulate(x, weight[None], bias[None], 1)

    def _modulate(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return modulate(x, scale, shift, 1)


class ConditionalLayerNorm(ConditionalScaleShift):
    """The transformer's LayerNorm, over the last axis of tokens x (B, T, C).

    The embedding is (B, E), or (B, G, E) for G equal groups of consecutive tokens. In a Decision
    Transformer, a group is the return-to-go, state and action tokens of one step.
    """

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        weight = torch.ones_like(self.weight) if weight is None else weight  # None is slower
        return F.layer_norm(x, self.weight.shape, weight, bias)

    def _modulate(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        B, C = len(x), x.shape[-1]
        scale, shift = scale.reshape(B, -1, 1, C), shift.reshape(B, -1, 1, C)  # (B, G, 1, C)
        normed = x.reshape(B, scale.shape[1], -1, C)  # (B, G, T / G, C)
        return (normed * scale).add_(shift).reshape(x.shape)  # LayerNorm(x) * scale + shift


class ConditionalBatchNorm(ConditionalScaleShift):
    """BatchNorm of x (B, C, ...), conditioned on embeddings (B, E)."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, embedding_size: int) -> None:
        super().__init__(channels, embedding_size)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, weight, bias, self.training)


class ConditionalGroupNorm(ConditionalScaleShift):
    """GroupNorm of x (B, C, ...), conditioned on embeddings (B, E)."""

    def __init__(self, groups: int, channels: int, embedding_size: int) -> None:
        super().__init__(channels, embedding_size)
        if groups < 1 or channels % groups:
            raise ValueError(f"{groups} groups do not divide {channels} channels")
        self.groups = groups

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.group_norm(x, self.groups, weight, bias)


def modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, channel_axis: int, batch_axis: int = 0
) -> Tensor:
    """Return x * scale + shift. Both are (B, *C), and x's axes C start at `channel_axis`."""
    shape, first = [1] * x.ndim, channel_axis % x.ndim  # the shape that broadcasts against x
    shape[batch_axis] = len(scale)
    shape[first : first + scale.ndim - 1] = scale.shape[1:]
    scale = scale.reshape(shape)
    out = x * scale if shift is None else torch.addcmul(shift.reshape(shape), x, scale)
    return out.to(x.dtype)


def xavier_init(model: nn.Module) -> None:
    """Initialise every W_s and W_b in `model` from Xavier's distribution instead of zero."""
    for module in model.modules():
        if isinstance(module, Modulation):
            nn.init.xavier_uniform_(module.weight)


def apply_recipe(model: nn.Module, recipe: Recipe) -> None:
    """Hide the hint from the layers that `recipe.norms` leaves out, and apply `recipe.init`."""
    layers = [m for m in model.modules() if isinstance(m, ConditionalScaleShift)]
    for index, layer in enumerate(layers):
        if recipe.conditional and layer.modulation and index not in recipe.conditioned(len(layers)):
            # e starts with the hint. The layer still reads the rest, such as a CLEVR question.
            if rest := layer.modulation.weight.shape[1] - 2 * recipe.width:
                layer.modulation = Modulation(rest, len(layer.weight))
                layer.modulation.unread = 2 * recipe.width
            else:
                layer.modulation = None
    if recipe.init == "xavier":
        xavier_init(model)


def mixes_examples(model: nn.Module) -> bool:
    """Say whether the model has BatchNorm, in which case splitting a batch changes its update."""
    batch_norms = nn.modules.batchnorm._BatchNorm, ConditionalBatchNorm
    return any(isinstance(module, batch_norms) for module in model.modules())


@torch.no_grad()
def fold_norms(model: nn.Module, e: Tensor) -> None:
    """Make each conditional layer an ordinary one, with the scale and shift of one e (E,)."""
    for layer in model.modules():
        if isinstance(layer, ConditionalScaleShift) and layer.modulation:
            scale, shift = layer.modulation(e, layer.weight, layer.bias)
            layer.weight.copy_(scale)
            layer.bias.copy_(shift)
            layer.modulation = None
