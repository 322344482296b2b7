"""Telling one model of the user's own from another."""

import ast
import hashlib
import inspect
import textwrap
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.norms import Modulation
from dt_cnt.engine.saving import unwrapped

LIBRARIES = ("torch", "dt_cnt", "builtins")  # whose upgrade must strand no run
MAX_DEPTH = 8
# What their layers' `extra_repr` leaves out. Their other attributes change between releases.
_SHAPING = {
    *("num_heads", "dropout", "activation", "batch_first", "norm_first"),
    *("gate", "betas", "scale", "groups", "method", "noise"),
}
_MACHINERY = frozenset(vars(nn.Module()))  # hooks, the mode, the tables of parameters


def _of_a_library(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] in LIBRARIES


def _bytecode(code: CodeType) -> object:
    constants = [_bytecode(c) if isinstance(c, CodeType) else plain(c) for c in code.co_consts]
    return code.co_code.hex(), code.co_names, constants


def _code(function: Any) -> object:
    """Return what a function does, whatever its comments and layout."""
    if not inspect.isfunction(function) or _of_a_library(function):
        return getattr(function, "__name__", type(function).__name__)
    with suppress(OSError, SyntaxError):  # typed at a prompt, or a lambda within a longer line
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return _bytecode(function.__code__)


def _methods(kind: type) -> list[object]:
    ours = (base for base in kind.__mro__ if not _of_a_library(base))
    members = (getattr(kind, name) for base in ours for name in vars(base) if name != "__dict__")
    return [_code(member) for member in members if inspect.isfunction(member)]


def plain(value: Any, depth: int = 0) -> object:
    """Return an attribute as plain values, with nothing that differs between processes."""
    inner = partial(plain, depth=depth + 1)
    if value is None or isinstance(value, int | float | str | bytes | Enum | range | slice):
        return repr(value)
    if isinstance(value, Tensor):
        return tuple(value.shape)
    if depth < MAX_DEPTH:
        if isinstance(value, list | tuple):
            return [inner(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(item)) for item in value)
        if isinstance(value, dict):
            return sorted(repr((inner(key), inner(item))) for key, item in value.items())
        if isinstance(value, partial):
            return inner([value.func, value.args, value.keywords])
        settings = isinstance(value, BaseModel | SimpleNamespace) or is_dataclass(value)
        if settings or type(value).__name__.endswith(("Config", "Namespace")):
            return inner(dict(getattr(value, "__dict__", {})))
    return _code(value)


def _layer(module: nn.Module) -> object:
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    shapes = [(name, tuple(tensor.shape), tensor.requires_grad) for name, tensor in tensors]
    kind = type(module)
    attributes = {k: v for k, v in vars(module).items() if k not in _MACHINERY and v is not None}
    library = _of_a_library(kind)
    kept = {k: v for k, v in attributes.items() if (k in _SHAPING if library else k[0] != "_")}
    return kind.__name__, _methods(kind), shapes, plain(kept), module.extra_repr()


def describe_model(model: nn.Module | None) -> dict[str, Any]:
    """Return what config.json says of it.

    The fingerprint covers each layer's class, code, shapes and public attributes. It leaves out
    the values of the weights, which each process may draw afresh. The backbone's leaves out CNT's
    parts too, so that a report can pair a CNT model with its baseline.
    """
    if model is None:
        return {"custom_model": False}
    model = unwrapped(model)
    of_cnt = [m for m in model.modules() if isinstance(m, HintEmbedding | Modulation)]
    left_out = {inner for module in of_cnt for inner in module.modules()}
    layers = {module: (name, _layer(module)) for name, module in model.named_modules()}
    backbone = [layer for module, layer in layers.items() if module not in left_out]
    size = sum(parameter.numel() for parameter in model.parameters())
    return {
        "custom_model": True,
        "model": f"{type(model).__name__}, {size:,} parameters",
        "model_fingerprint": hashlib.sha256(repr(list(layers.values())).encode()).hexdigest(),
        "backbone_fingerprint": hashlib.sha256(repr(backbone).encode()).hexdigest(),
    }
