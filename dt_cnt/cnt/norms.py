"""Conditional normalisation: out = norm(x) (gamma + W_s e) + beta + W_b e."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.recipe import Recipe


class Modulation(nn.Module):
    """W_s and W_b: the one mechanism behind every conditional layer.

    Both start at zero, and use no random numbers, so a conditional network starts out equal to the
    plain one built from the same seed.
    """

    unread = 0  # how many of the embedding's first values it passes over

    def __init__(self, embedding_size: int, channels: int, shift: bool = True) -> None:
        super().__init__()
        self.shift = shift
        self.weight = nn.Parameter(torch.zeros((1 + shift) * channels, embedding_size))

    def forward(
        self, e: Tensor, gamma: Tensor | None, beta: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the scale and shift (..., C) for embeddings e (..., E)."""
        change = F.linear(e[..., self.unread :] if self.unread else e, self.weight)
        scale, shift = change.chunk(2, dim=-1) if self.shift else (change, None)
        if shift is not None and beta is not None:
            shift = shift + beta
        return scale + (1 if gamma is None else gamma), shift


def modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, channel_axis: int, batch_axis: int = 0
) -> Tensor:
    """Apply scales and shifts (B, *C) to x, whose axes from `channel_axis` on have the shape C."""
    shape, first = [1] * x.ndim, channel_axis % x.ndim
    shape[batch_axis] = len(scale)
    shape[first : first + scale.ndim - 1] = scale.shape[1:]
    scale = scale.reshape(shape)
    out = x * scale if shift is None else torch.addcmul(shift.reshape(shape), x, scale)
    return out.to(x.dtype)


def xavier_init(model: nn.Module) -> None:
    """Start every W_s and W_b in `model` from Xavier's distribution instead of zero."""
    for module in model.modules():
        if isinstance(module, Modulation):
            nn.init.xavier_uniform_(module.weight)


class ConditionalScaleShift(nn.Module):
    """Scale and shift the channels of x (B, C, ...) by embeddings e (B, E), without normalising.

    With `embedding_size` 0, this layer and each of its subclasses is the ordinary one.
    """

    def __init__(self, channels: int, embedding_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.modulation = Modulation(embedding_size, channels) if embedding_size else None

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return x if weight is None or bias is None else modulate(x, weight[None], bias[None], 1)

    def _modulate(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return modulate(x, scale, shift, 1)

    def forward(self, x: Tensor, e: Tensor | None = None) -> Tensor:
        if self.modulation is None:
            return self._normalise(x, self.weight, self.bias)
        if e is None:
            raise ValueError("a conditional layer needs an embedding")
        scale, shift = self.modulation(e, self.weight, self.bias)
        return self._modulate(self._normalise(x, None, None), scale, shift)


class ConditionalLayerNorm(ConditionalScaleShift):
    """LayerNorm over the last axis of tokens x (B, T, C).

    e is (B, E), one embedding an example, or (B, G, E), one for each run of T / G tokens.
    """

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        weight = torch.ones_like(self.weight) if weight is None else weight  # a faster kernel
        return F.layer_norm(x, self.weight.shape, weight, bias)

    def _modulate(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        scale, shift = (part.reshape(len(x), -1, 1, x.shape[-1]) for part in (scale, shift))
        runs = x.reshape(len(x), scale.shape[1], -1, x.shape[-1])
        return (runs * scale).add_(shift).reshape(x.shape)  # addcmul's backward is slower


class ConditionalBatchNorm(ConditionalScaleShift):
    """BatchNorm of x (B, C, ...)."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, embedding_size: int) -> None:
        super().__init__(channels, embedding_size)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, weight, bias, self.training)


class ConditionalGroupNorm(ConditionalScaleShift):
    """GroupNorm of x (B, C, ...)."""

    def __init__(self, groups: int, channels: int, embedding_size: int) -> None:
        super().__init__(channels, embedding_size)
        if groups < 1 or channels % groups:
            raise ValueError(f"{groups} groups do not divide {channels} channels")
        self.groups = groups

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.group_norm(x, self.groups, weight, bias)


def apply_recipe(model: nn.Module, recipe: Recipe) -> None:
    """Hide the hint from the layers that the recipe leaves out, and initialise the others.

    The hint comes first in an embedding. Whatever follows it, such as a question, is still read.
    """
    layers = [m for m in model.modules() if isinstance(m, ConditionalScaleShift)]
    for place, layer in enumerate(layers):
        if recipe.conditional and layer.modulation and place not in recipe.conditioned(len(layers)):
            if rest := layer.modulation.weight.shape[1] - 2 * recipe.width:
                layer.modulation = Modulation(rest, len(layer.weight))
                layer.modulation.unread = 2 * recipe.width
            else:
                layer.modulation = None
    if recipe.init == "xavier":
        xavier_init(model)


def mixes_examples(model: nn.Module) -> bool:
    """Say whether the model has BatchNorm, so that splitting a batch would change its update."""
    kinds = nn.modules.batchnorm._BatchNorm, ConditionalBatchNorm
    return any(isinstance(module, kinds) for module in model.modules())


@torch.no_grad()
def fold_norms(model: nn.Module, e: Tensor) -> None:
    """Make the conditional layers ordinary ones, which do what they did for one embedding (E,)."""
    for layer in model.modules():
        if isinstance(layer, ConditionalScaleShift) and layer.modulation:
            scale, shift = layer.modulation(e, layer.weight, layer.bias)
            layer.weight.copy_(scale)
            layer.bias.copy_(shift)
            layer.modulation = None
