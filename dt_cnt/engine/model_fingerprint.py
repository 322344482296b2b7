"""Fingerprints of a model that the user passes as a Python object, as in `train_atari(c, model)`.

Such a model is known by its layers, their attributes, its first weights and its source files. A
model whose code has no file, as in a notebook, gets a random fingerprint, and so a new run.
"""

import hashlib
import inspect
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.norms import Modulation
from dt_cnt.engine import source_files
from dt_cnt.engine.checkpoints import checksum, unwrapped

LIBRARIES = ("torch", "dt_cnt", "builtins")  # left out, so that runs can resume after an upgrade
MAX_DEPTH = 8
# Options of the libraries' layers that `extra_repr` omits. Other attributes vary between releases.
LAYER_OPTIONS = {
    *("num_heads", "dropout", "activation", "batch_first", "norm_first"),
    *("gate", "betas", "scale", "groups", "method", "noise"),
}
MODULE_INTERNALS = frozenset(vars(nn.Module()))  # hooks, the mode, the tables of parameters
# For a model whose training was stopped: the weights that it was left with, and its first ones.
_stopped: WeakKeyDictionary[nn.Module, tuple[str, str]] = WeakKeyDictionary()
_random_ids: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def _file_of(thing: Any) -> str:
    return getattr(sys.modules.get(thing.__module__), "__file__", None) or ""


def _of_a_library(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] in LIBRARIES


class _Description:
    """A model as plain values, with nothing that differs between processes."""

    def __init__(self) -> None:
        self.modules: set[str] = set()  # whose files hold its code
        self.tensors: list[Tensor] = []  # those in attributes, which are not among the weights
        self.seen: set[int] = set()
        self.lacks_source = False

    def code(self, thing: Any, depth: int) -> object:
        """Describe a class or function by its name, and note the module that holds its source."""
        if _of_a_library(thing) or id(thing) in self.seen:
            return thing.__name__
        self.seen.add(id(thing))
        self.modules.add(thing.__module__)
        self.lacks_source |= not os.path.isfile(_file_of(thing))
        if inspect.isclass(thing):
            inner = list(thing.__bases__)
        else:  # the source does not show the values that a function was made with
            inner = [thing.__defaults__, *(cell.cell_contents for cell in thing.__closure__ or ())]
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
        given = {
            k: v for k, v in vars(module).items() if k not in MODULE_INTERNALS and v is not None
        }
        library = _of_a_library(type(module))
        kept = {k: v for k, v in given.items() if k in LAYER_OPTIONS or not library}
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        own_hooks = [hook for hook in hooks if not _of_a_library(getattr(hook, "func", hook))]
        return self.plain([type(module), kept, own_hooks]), shapes, module.extra_repr()


def _weights(model: nn.Module, more: list[Tensor]) -> str:
    tensors = *model.parameters(), *model.buffers(), *more
    known = (x.detach().cpu().contiguous() for x in tensors if not nn.parameter.is_lazy(x))
    return checksum({f"{place:09d}": x for place, x in enumerate(known)}, "")


@contextmanager
def resumable(model: nn.Module | None, about: dict[str, Any]) -> Iterator[None]:
    """If training is interrupted, let the same call resume it, though the weights have changed."""
    try:
        yield
    except KeyboardInterrupt:
        if model is not None and "first_weights" in about:
            _stopped[unwrapped(model)] = _weights(unwrapped(model), []), about["first_weights"]
        raise


def describe_model(model: nn.Module | None) -> dict[str, Any]:
    """Return what config.json records of the model.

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
    if found.lacks_source:  # only an interrupted run of this very object can be resumed
        stopped = model in _stopped and _stopped[model][0] == _weights(model, [])
        code = _random_ids[model] = _random_ids[model] if stopped else uuid.uuid4().hex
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
