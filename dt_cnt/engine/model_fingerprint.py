"""Telling one model of the user's own from another."""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.norms import Modulation
from dt_cnt.engine import source_files
from dt_cnt.engine.checkpoints import checksum, unwrapped

LIBRARIES = ("torch", "dt_cnt", "builtins")  # whose upgrade must strand no run
MAX_DEPTH = 8
# What their layers' `extra_repr` leaves out. Their other attributes change between releases.
_SHAPING = {
    *("num_heads", "dropout", "activation", "batch_first", "norm_first"),
    *("gate", "betas", "scale", "groups", "method", "noise"),
}
_MACHINERY = frozenset(vars(nn.Module()))  # hooks, the mode, the tables of parameters
# For a model whose training was stopped: the weights that it was left with, and its first ones.
_stopped: WeakKeyDictionary[nn.Module, tuple[str, str]] = WeakKeyDictionary()


def _of_a_library(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] in LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


class _Description:
    """A model as plain values, with nothing that differs between processes."""

    def __init__(self) -> None:
        self.modules: set[str] = set()  # whose files hold its code
        self.tensors: list[Tensor] = []  # beside the weights
        self.seen: set[int] = set()

    def code(self, thing: Any, depth: int) -> object:
        """A class or function is known by its file. In a notebook, by its bytecode and names."""
        if _of_a_library(thing) or id(thing) in self.seen:
            return thing.__name__
        self.seen.add(id(thing))
        self.modules.add(thing.__module__)
        filed, inner = hasattr(sys.modules.get(thing.__module__), "__file__"), list[Any]()
        if inspect.isclass(thing):
            members = (v for k, v in vars(thing).items() if callable(v) or k[0] != "_")
            inner += [*thing.__bases__, *(() if filed else members)]
        else:
            inner += [thing.__defaults__, *(cell.cell_contents for cell in thing.__closure__ or ())]
            if not filed:
                named = sorted(set(_names(thing.__code__)) & set(thing.__globals__))
                inner += [thing.__code__, *map(thing.__globals__.get, named)]
        return thing.__qualname__, [self.plain(value, depth) for value in inner]

    def plain(self, value: Any, depth: int = 0) -> object:
        inner = partial(self.plain, depth=depth + 1)
        if value is None or isinstance(value, int | float | str | bytes | Enum | range | slice):
            return repr(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return tuple(value.shape)
        if isinstance(value, np.ndarray | np.generic):
            return hashlib.sha256(value.tobytes()).hexdigest()
        if inspect.isclass(value) or inspect.isfunction(value):
            return self.code(value, depth)
        if inspect.ismodule(value):
            self.modules.add(value.__name__)
        elif isinstance(value, CodeType):
            return value.co_code.hex(), value.co_names, [inner(c) for c in value.co_consts]
        elif depth < MAX_DEPTH and not isinstance(value, nn.Module):
            if isinstance(value, list | tuple):
                return [inner(item) for item in value]
            if isinstance(value, set | frozenset):
                return sorted(repr(inner(item)) for item in value)
            if isinstance(value, dict):
                return sorted(repr((inner(key), inner(item))) for key, item in value.items())
            if isinstance(value, partial):
                return inner([value.func, value.args, value.keywords])
            settings = isinstance(value, BaseModel | SimpleNamespace) or is_dataclass(value)
            own = type(value).__module__ in {"__main__", *self.modules}
            if settings or own or type(value).__name__.endswith(("Config", "Namespace")):
                return inner([type(value), dict(getattr(value, "__dict__", {}))])
        return getattr(value, "__name__", type(value).__name__)

    def layer(self, module: nn.Module) -> object:
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        shaped = [(name, x) for name, x in tensors if not nn.parameter.is_lazy(x)]
        shapes = [(name, tuple(x.shape), x.requires_grad) for name, x in shaped]
        given = {k: v for k, v in vars(module).items() if k not in _MACHINERY and v is not None}
        library = _of_a_library(type(module))
        kept = {k: v for k, v in given.items() if k in _SHAPING or not library}
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        own_hooks = [hook for hook in hooks if not _of_a_library(getattr(hook, "func", hook))]
        return self.plain([type(module), kept, own_hooks]), shapes, module.extra_repr()


def _weights(model: nn.Module, more: list[Tensor]) -> str:
    tensors = *model.parameters(), *model.buffers(), *more
    known = (x.detach().cpu().contiguous() for x in tensors if not nn.parameter.is_lazy(x))
    return checksum({f"{place:09d}": x for place, x in enumerate(known)}, "")


@contextmanager
def resumable(model: nn.Module | None, about: dict[str, Any]) -> Iterator[None]:
    """If training is stopped, let the same call go on, though the model's weights have moved."""
    try:
        yield
    except KeyboardInterrupt:
        if model is not None and "first_weights" in about:
            _stopped[unwrapped(model)] = _weights(unwrapped(model), []), about["first_weights"]
        raise


def describe_model(model: nn.Module | None) -> dict[str, Any]:
    """Return what config.json says of it.

    The fingerprint covers its layers' classes, shapes and attributes, and the files of its code.
    The backbone's leaves out CNT's parts, so that a report can pair a CNT model with its baseline.
    """
    if model is None:
        return {"custom_model": False}
    model, found = unwrapped(model), _Description()
    of_cnt = [m for m in model.modules() if isinstance(m, HintEmbedding | Modulation)]
    left_out = {inner for module in of_cnt for inner in module.modules()}
    layers = {module: (name, found.layer(module)) for name, module in model.named_modules()}
    backbone = [layer for module, layer in layers.items() if module not in left_out]
    code = source_files.fingerprint(found.modules, named=False)
    size = sum(x.numel() for x in model.parameters() if not nn.parameter.is_lazy(x))
    left_with, first = _stopped.get(model, (None, None))
    return {
        "custom_model": True,
        "model": f"{type(model).__name__}, {size:,} parameters",
        "model_fingerprint": hashlib.sha256(repr([code, *layers.values()]).encode()).hexdigest(),
        "backbone_fingerprint": hashlib.sha256(repr([code, *backbone]).encode()).hexdigest(),
        "first_weights": first
        if left_with == _weights(model, [])
        else _weights(model, found.tensors),
    }
