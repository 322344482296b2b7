"""Finding the layers that `add_cnt` can condition, and explaining why it cannot do others."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from dt_cnt.cnt.norms import Modulation
from dt_cnt.cnt.sites import Intercept, SiteSpec, copied, has_computed_terms

# _NormBase is the base class of BatchNorm and InstanceNorm.
NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_LOOKS_LIKE_NORM = re.compile(r"Norm(?![a-z])|Normali[sz]ation")
Places = Iterable[str] | Mapping[str, int | tuple[int, int]]


def _checked_names(net: nn.Module, given: Iterable[str], option: str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    known = dict(net.named_modules(remove_duplicate=False))
    for name in names:
        if name not in known:
            raise ValueError(f"{option} names {name!r}, which is not in net.named_modules().")
    return names


def _modules_under(net: nn.Module, given: Iterable[str], option: str) -> set[nn.Module]:
    names = _checked_names(net, given, option)
    return {module for name in names for module in net.get_submodule(name).modules()}


def _sequence_first(net: nn.Module) -> set[nn.Module]:
    """Return the modules inside torch's own transformers that take (T, B, C)."""
    modules: set[nn.Module] = set()
    for module in net.modules():
        stack = isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder)
        layer = module.get_submodule("layers.0") if stack else module
        if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            modules.update(() if layer.self_attn.batch_first else module.modules())
    return modules


def _calls_torch_once(layer: nn.Module, weight: Tensor) -> bool:
    """Run a copy of the layer, to see if it passes its weight and bias to a torch norm once."""
    probe = copied(layer).eval()
    calls: list[bool] = []

    def affine(x: Tensor, gamma: Tensor | None, beta: Tensor | None, last: bool) -> Tensor:
        calls.append(_same(gamma, probe.weight) and _same(beta, getattr(probe, "bias", None)))
        return x

    channels = tuple(weight.shape)
    shapes = [(2, *channels, *(2,) * n) for n in (2, 1, 0, 3)] + [(2, 2, 2, *channels)]
    for shape in shapes:
        calls.clear()
        # The layer's input shape is unknown, and libraries reject a wrong one in different ways.
        with suppress(RuntimeError, ValueError, AssertionError, IndexError, TypeError):
            with torch.no_grad(), Intercept(affine):
                probe(weight.new_ones(shape))
            return calls == [True]
    return False


def _same(passed: Tensor | None, stored: object) -> bool:
    if passed is None or not isinstance(stored, Tensor):
        return passed is None and not isinstance(stored, Tensor)
    return torch.equal(passed.float(), stored.float())


def _obstacle(layer: nn.Module, skipped: set[nn.Module]) -> str:
    """Return why this layer prevents `add_cnt` from working, or "" if it does not."""
    parameters = dict(layer.named_parameters(recurse=False))
    if isinstance(layer, torch.jit.ScriptModule) or hasattr(layer, "_orig_mod"):
        return "it is scripted or compiled; add CNT first"
    if isinstance(layer, Modulation):
        return "the network is conditional already"
    if any(nn.parameter.is_lazy(parameter) for parameter in parameters.values()):
        return "it is lazy; call the network once first"
    if layer in skipped:
        return ""
    if not isinstance(layer, NORMS):  # refuse a hand-written norm instead of silently missing it
        wraps = any(isinstance(inner, NORMS) for inner in layer.modules())
        weighted = parameters or isinstance(getattr(layer, "weight", None), Tensor)
        named = _LOOKS_LIKE_NORM.search(type(layer).__name__)
        return "it is none of torch's norm layers" if named and weighted and not wraps else ""
    if layer.weight is None:
        return ""
    if has_computed_terms(layer) or "forward" in vars(layer):
        return "its weight, bias or forward has been replaced, as pruning does"
    if isinstance(layer, nn.SyncBatchNorm) and type(layer) is not nn.SyncBatchNorm:
        return "across processes it bypasses torch's norm functions"
    if not _calls_torch_once(layer, parameters["weight"]):
        return "its forward does not pass its weight and bias to one of torch's norm functions"
    return ""


def _place(name: str, layer: nn.Module, given: int | tuple[int, int] | None) -> tuple[int, int]:
    """Return the number of channels in a place's output, and their axis."""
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
) -> list[SiteSpec]:
    """Return the layers to condition: first the norms in order, then the named places."""
    skipped = _modules_under(net, skip, "skip")
    time_major = _sequence_first(net) | _modules_under(net, sequence_first, "sequence_first")
    sites = []
    for name, layer in net.named_modules():
        if obstacle := _obstacle(layer, skipped):
            raise ValueError(
                f"Cannot condition {name or 'the network'!r} ({type(layer).__name__}): {obstacle}. "
                "A norm layer can be left as it is with skip=[name]."
            )
        if isinstance(layer, NORMS) and layer.weight is not None and layer not in skipped:
            shape, shift = tuple(layer.weight.shape), getattr(layer, "bias", None) is not None
            sites.append(SiteSpec(name, shape, shift, layer in time_major, None))
    for name in dict.fromkeys(_checked_names(net, places, "places")):
        layer = net.get_submodule(name)
        parent = net.get_submodule(name.rpartition(".")[0])
        taken = any(net.get_submodule(site.name) is layer for site in sites)
        # These parents' fused kernels read a child's weights directly, so `fold` cannot wrap it.
        fused = isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer)
        if not name or taken or fused or "forward" in vars(layer):
            raise ValueError(f"{name!r} cannot be a place. Name another layer.")
        channels, axis = _place(name, layer, places[name] if isinstance(places, Mapping) else None)
        sites.append(SiteSpec(name, (channels,), True, layer in time_major, axis))
    if not sites:
        norms = [name for name, layer in net.named_modules() if isinstance(layer, NORMS)]
        note = f" ({norms[0]!r} is skipped or has no weight)" if norms else ""
        raise ValueError(
            f"{type(net).__name__} has no norm layer to condition{note}. Name layers whose "
            "outputs should be scaled and shifted, with places=[...]."
        )
    return sites
