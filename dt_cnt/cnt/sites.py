"""How `add_cnt` conditions one layer of a user's network, without replacing the layer.

The layer's own `forward` runs, and its call of torch's normalisation function is intercepted. That
call shows where the channels are, and comes before any activation that a subclass has fused in.
"""

import copy
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dt_cnt.cnt.norms import Modulation, modulate

M = TypeVar("M", bound=nn.Module)


class Signature(NamedTuple):
    weight: int  # the index of the `weight` argument; `bias` is the next one
    has_bias: bool
    channels_last: bool


NORM_FUNCTIONS = {
    F.batch_norm: Signature(3, True, False),
    F.instance_norm: Signature(3, True, False),
    F.group_norm: Signature(2, True, False),
    F.layer_norm: Signature(2, True, True),
    F.rms_norm: Signature(2, False, True),
    torch.group_norm: Signature(2, True, False),
    torch.layer_norm: Signature(2, True, True),
    torch.rms_norm: Signature(2, False, True),
}
Affine = Callable[[Tensor, Tensor | None, Tensor | None, bool], Tensor]  # x, weight, bias, last


class Intercept(TorchFunctionMode):
    """Make torch's norm functions leave their weight and bias to `affine`, which runs next."""

    def __init__(self, affine: Affine) -> None:
        super().__init__()
        self.affine = affine

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func not in NORM_FUNCTIONS:
            return func(*args, **kwargs)
        signature, terms = NORM_FUNCTIONS[func], [None, None]  # the weight and the bias
        for i, name in enumerate(("weight", "bias")[: 1 + signature.has_bias]):
            if signature.weight + i < len(args):
                terms[i], args[signature.weight + i] = args[signature.weight + i], None
            else:
                terms[i] = kwargs.pop(name, None)
        return self.affine(func(*args, **kwargs), terms[0], terms[1], signature.channels_last)


class _Unscaled:
    """A view of a norm layer in which its weight and bias are None."""

    weight = bias = None

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


def copied(module: M) -> M:
    """Deep-copy a module, also where spectral_norm or pruning left a non-leaf tensor on it."""
    values = (value for layer in module.modules() for value in vars(layer).values())
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})


def has_computed_terms(layer: nn.Module) -> bool:
    """Say whether a norm's weight or bias is computed from other tensors, as after pruning."""
    return any(
        name not in layer._parameters and getattr(layer, name, None) is not None
        for name in ("weight", "bias")
    )


class Call(threading.local):
    """Holds the embedding during one thread's forward pass. All sites of a model share one."""

    def __init__(self) -> None:
        self.embed: Callable[[int], Tensor] | None = None
        self.e: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Call, ()

    def embedding(self, batch: int, name: str) -> Tensor:
        """Return the embedding. The first layer to run makes it, since it knows the batch size."""
        if self.embed is None:
            raise RuntimeError(
                f"Layer {name!r} ran outside a call of the CNT model. Call the model itself, "
                "without gradient checkpointing, or fold it first."
            )
        if self.e is None:
            self.e = self.embed(batch)
        if self.e.ndim == 2 and len(self.e) not in (1, batch):
            raise ValueError(
                f"Layer {name!r} sees a batch of {batch}, but there are {len(self.e)} hints. If "
                "its input is (T, B, C), name it in sequence_first; otherwise name it in skip."
            )
        return self.e


class SiteSpec(NamedTuple):
    """A layer to condition: a norm, or a *place*, which is any layer whose output is modulated."""

    name: str  # in net.named_modules()
    shape: tuple[int, ...]  # of its channels
    shift: bool  # false for a norm without a bias
    sequence_first: bool  # it takes (T, B, C)
    channel_axis: int | None  # None for a norm, whose intercepted call gives the axis


class Site(nn.Module):
    """Holds W_s and W_b for one layer, and applies them when that layer runs."""

    def __init__(self, spec: SiteSpec, embedding_size: int, call: Call) -> None:
        super().__init__()
        self.name, self.shape, self.call = spec.name, spec.shape, call
        self.sequence_first, self.channel_axis = spec.sequence_first, spec.channel_axis
        self.modulation = Modulation(embedding_size, math.prod(spec.shape), spec.shift)

    def attach(self, layer: nn.Module) -> None:
        run = self.run_norm if self.channel_axis is None else self.run_place
        layer.forward = partial(run, layer)

    def check(self, layer: nn.Module) -> None:
        """Refuse a layer that has lost its conditioning, or that `fold` could not write to."""
        if "forward" not in layer.__dict__:
            raise RuntimeError(f"Layer {self.name!r} was replaced after add_cnt.")
        if self.channel_axis is None and has_computed_terms(layer):
            raise RuntimeError(
                f"Layer {self.name!r} is conditioned, so it cannot be pruned or parametrised."
            )

    def extra_repr(self) -> str:
        return repr(self.name)

    def terms(
        self, e: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return gamma + W_s e and beta + W_b e, each (B, *shape)."""
        flat = (None if term is None else term.flatten() for term in (weight, bias))
        scale, shift = self.modulation(e, *flat)
        shape = (len(e), *self.shape)
        return scale.reshape(shape), None if shift is None else shift.reshape(shape)

    def _condition(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int
    ) -> Tensor:
        batch_axis = int(self.sequence_first and axis % x.ndim > 1)
        if axis % x.ndim == 0:
            raise ValueError(f"Layer {self.name!r} got shape {tuple(x.shape)}, with no batch axis.")
        e = self.call.embedding(x.shape[batch_axis], self.name)
        if e.ndim == 2:
            return modulate(x, *self.terms(e, weight, bias), axis, batch_axis)
        # e is (B, T, E). Treat each of the B * T hints, with the tokens it covers, as an example.
        (B, T, _), terms = e.shape, self.terms(e.flatten(0, 1), weight, bias)
        rows = x.movedim(batch_axis, 0)
        if len(rows) == B * T:  # the network has flattened its tokens already
            return modulate(x, *terms, axis, batch_axis)
        if len(rows) != B or axis % x.ndim < 2 or rows.shape[1] % T:
            raise ValueError(
                f"Layer {self.name!r} sees shape {tuple(x.shape)}, which does not fit {B} examples "
                f"with {T} hints each. Name it in sequence_first or in skip."
            )
        groups = rows.reshape(B * T, -1, *rows.shape[2:])
        return modulate(groups, *terms, axis).reshape(rows.shape).movedim(0, batch_axis)

    def _affine(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, channels_last: bool
    ) -> Tensor:
        return self._condition(x, weight, bias, -len(self.shape) if channels_last else 1)

    def run_norm(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if type(layer) is nn.SyncBatchNorm:  # across processes, it calls no norm function
            x = nn.SyncBatchNorm.forward(_Unscaled(layer), *args, **kwargs)  # type: ignore[arg-type]
            return self._condition(x, layer.weight, layer.bias, 1)
        with Intercept(self._affine):
            return type(layer).forward(layer, *args, **kwargs)

    def run_place(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        x, axis = type(layer).forward(layer, *args, **kwargs), self.channel_axis or 1
        has_axis = isinstance(x, Tensor) and -x.ndim <= axis < x.ndim
        if not has_axis or x.shape[axis] != self.shape[0]:
            actual = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"Place {self.name!r} should give {self.shape[0]} channels on axis {axis}, not "
                f"{actual}. Give it as places={{name: (channels, axis)}}."
            )
        return self._condition(x, None, None, axis)


class FixedAffine(nn.Module):
    """A constant scale and shift, which `fold` puts after each place."""

    def __init__(self, weight: Tensor, bias: Tensor, channel_axis: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)
        self.channel_axis = channel_axis

    def forward(self, x: Tensor) -> Tensor:
        return modulate(x, self.weight[None], self.bias[None], self.channel_axis)
