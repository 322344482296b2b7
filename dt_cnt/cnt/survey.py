"""Finding the layers of a network that can be conditioned, and refusing those that cannot."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dt_cnt.cnt.norms import Modulation
from dt_cnt.cnt.sites import Intercept, copied, has_computed_terms

# BatchNorm and InstanceNorm share the first.
NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_LOOKS_LIKE_NORM = re.compile(r"Norm(?![a-z])|Normali[sz]ation")
Places = Iterable[str] | Mapping[str, int | tuple[int, int]]


class Target(NamedTuple):
    name: str
    shape: tuple[int, ...]
    shift: bool
    sequence_first: bool
    channel_axis: int | None  # None for a norm layer


def _names(net: nn.Module, given: Iterable[str], option: str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    known = dict(net.named_modules(remove_duplicate=False))
    for name in names:
        if name not in known:
            raise ValueError(f"{option} names {name!r}, which is not in net.named_modules().")
    return names


def _within(net: nn.Module, names: list[str]) -> set[nn.Module]:
    return {module for name in names for module in net.get_submodule(name).modules()}


def _sequence_first(net: nn.Module) -> set[nn.Module]:
    """Return the parts of torch's own transformers that take (T, B, C)."""
    found: set[nn.Module] = set()
    for module in net.modules():
        stack = isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder)
        layer = module.get_submodule("layers.0") if stack else module
        if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            found.update(() if layer.self_attn.batch_first else module.modules())
    return found


def _calls_torch_once(layer: nn.Module, weight: Tensor) -> bool:
    """Try a copy of the layer: does it hand its own weight and bias to one of torch's norms?"""
    probe = copied(layer).eval()
    calls: list[bool] = []

    def affine(x: Tensor, gamma: Tensor | None, beta: Tensor | None, last: bool) -> Tensor:
        pairs = (gamma, probe.weight), (beta, getattr(probe, "bias", None))
        calls.append(all(_same(given, own) for given, own in pairs))
        return x

    channels = tuple(weight.shape)
    shapes = [(2, *channels, *(2,) * n) for n in (2, 1, 0, 3)] + [(2, 2, 2, *channels)]
    for shape in shapes:
        calls.clear()
        # A wrong shape for this layer: each library says so in its own way.
        with suppress(RuntimeError, ValueError, AssertionError, IndexError, TypeError):
            with torch.no_grad(), Intercept(affine):
                probe(weight.new_ones(shape))
            return calls == [True]
    return False


def _same(given: Tensor | None, own: object) -> bool:
    if given is None or not isinstance(own, Tensor):
        return given is None and not isinstance(own, Tensor)
    return given.shape == own.shape and torch.equal(given.float(), own.float())


def _obstacle(layer: nn.Module, skipped: set[nn.Module]) -> str:
    """Say why a layer cannot be conditioned, if it should be and cannot."""
    own = dict(layer.named_parameters(recurse=False))
    if isinstance(layer, torch.jit.ScriptModule) or hasattr(layer, "_orig_mod"):
        return "it is scripted or compiled; add CNT first"
    if isinstance(layer, Modulation):
        return "the network is conditional already"
    if any(nn.parameter.is_lazy(parameter) for parameter in own.values()):
        return "it is lazy; call the network once first"
    if layer in skipped:
        return ""
    if not isinstance(layer, NORMS):
        wraps = any(isinstance(inner, NORMS) for inner in layer.modules())
        weighted = own or isinstance(getattr(layer, "weight", None), Tensor)
        named = _LOOKS_LIKE_NORM.search(type(layer).__name__)
        return "it is none of torch's norm layers" if named and weighted and not wraps else ""
    if layer.weight is None:
        return ""
    if has_computed_terms(layer) or "forward" in vars(layer):
        return "its weight, bias or forward has been replaced, as pruning does"
    if isinstance(layer, nn.SyncBatchNorm) and type(layer) is not nn.SyncBatchNorm:
        return "across processes it bypasses torch's norm functions"
    if not _calls_torch_once(layer, own["weight"]):
        return "its forward does not pass its weight and bias to one of torch's norm functions"
    return ""


def _place(name: str, layer: nn.Module, given: int | tuple[int, int] | None) -> tuple[int, int]:
    """Return the number of channels that a place gives, and their axis."""
    if isinstance(given, tuple):
        return given
    axis = -1 if isinstance(layer, nn.Linear | nn.Embedding) else 1
    sizes = (getattr(layer, key, None) for key in ("out_channels", "out_features", "embedding_dim"))
    channels = given or next(filter(None, sizes), None)
    if channels is None:
        raise ValueError(
            f"Place {name!r} ({type(layer).__name__}) does not say how many channels it gives. "
            f"Pass places={{{name!r}: channels}}."
        )
    return channels, axis


def survey(
    net: nn.Module, places: Places, skip: Iterable[str], sequence_first: Iterable[str]
) -> list[Target]:
    skipped = _within(net, _names(net, skip, "skip"))
    turned = _sequence_first(net) | _within(net, _names(net, sequence_first, "sequence_first"))
    targets = []
    for name, layer in net.named_modules():
        if obstacle := _obstacle(layer, skipped):
            raise ValueError(
                f"Cannot condition {name or 'the network'!r} ({type(layer).__name__}): {obstacle}. "
                "A norm layer can be left as it is with skip=[name]."
            )
        if isinstance(layer, NORMS) and layer.weight is not None and layer not in skipped:
            shift = getattr(layer, "bias", None) is not None
            targets.append(Target(name, tuple(layer.weight.shape), shift, layer in turned, None))
    for name in dict.fromkeys(_names(net, places, "places")):
        layer = net.get_submodule(name)
        parent = net.get_submodule(name.rpartition(".")[0])
        taken = any(net.get_submodule(target.name) is layer for target in targets)
        # Their weights are read by a fused kernel, which a folded place would not survive.
        fused = isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer)
        if not name or taken or fused or "forward" in vars(layer):
            raise ValueError(f"{name!r} cannot be a place. Name another layer.")
        channels, axis = _place(name, layer, places[name] if isinstance(places, Mapping) else None)
        targets.append(Target(name, (channels,), True, layer in turned, axis))
    if not targets:
        bare = [name for name, layer in net.named_modules() if isinstance(layer, NORMS)]
        left = f" ({bare[0]!r} is skipped or has no weight)" if bare else ""
        raise ValueError(
            f"{type(net).__name__} has no norm layer to condition{left}. Name layers whose "
            "outputs should be scaled and shifted, with places=[...]."
        )
    return targets
