"""The user's own parts, each named as `package.module:object`.

A part is imported only when a command, a study or a call names it. A run folder never does.
"""

import ast
import hashlib
import importlib
import inspect
import os
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.cnt.adapter import with_recipe
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.config import PART, PARTS, LossSettings
from dt_cnt.engine import limits
from dt_cnt.engine.models import plain
from dt_cnt.errors import UserError, suggestion
from dt_cnt.progress import say


def _library_folders() -> tuple[str, ...]:
    """Python's own, each one that pip installs into, and torch's, which may be a source build."""
    installs = [path for path in sys.path if path and any(Path(path).glob("*.dist-info"))]
    folders = (sysconfig.get_path("stdlib"), os.path.dirname(torch.__file__), *installs)
    return tuple(os.path.join(folder, "") for folder in folders)


def _failure(what: str, error: Exception) -> UserError:
    """Say where the user's own code failed, in one line."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if os.path.isfile(f.filename)]
    others = (*_library_folders(), os.path.dirname(__file__))
    own = [f for f in frames if not f.filename.startswith(others)]
    where = f" at line {own[-1].lineno} of {own[-1].filename}" if own else ""
    return UserError(f"{what}{where}: {type(error).__name__}: {' '.join(str(error).split())}")


def find(name: str) -> Callable[..., Any]:
    if not PART.fullmatch(name):
        raise UserError(f"{name!r} should name a part as package.module:object.")
    module_name, _, path = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    if module_name.endswith(".py"):
        raise UserError(f"Name the module without its suffix: {module_name[:-3]}:{path}.")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(
            f"{error.name}."
        ):
            raise UserError(f"There is no module {module_name} here, or installed.") from None
        raise _failure(f"Importing {module_name} failed", error) from error
    try:
        found = reduce(getattr, path.split("."), module)
    except AttributeError:
        raise UserError(f"{module_name} has no {path}.{suggestion(path, dir(module))}") from None
    if not callable(found) or isinstance(found, nn.Module):
        raise UserError(f"{name} must be a class or a function that builds the part.")
    return found


def build(part: str | Callable[..., Any], kind: Any, *given: Any, args: Mapping[str, Any]) -> Any:
    """Call the part's factory, which must return an instance of `kind`."""
    factory = find(part) if isinstance(part, str) else part
    try:
        made = factory(*given, **args)
    except Exception as error:
        if limits.ran_out(error):
            raise
        raise _failure(f"Building {part} failed", error) from error
    if not isinstance(made, kind):
        raise UserError(f"{part} must return a {kind.__name__}, not {type(made).__name__}.")
    return made


def build_model(
    part: str | Callable[..., Any], spec: Any, args: Mapping[str, Any], targets: int, cnt: Recipe
) -> nn.Module:
    """A model whose `forward` takes no hint gets CNT through `add_cnt`."""
    model = build(part, nn.Module, spec, args=args)
    try:
        return with_recipe(model, targets, cnt)
    except ValueError as error:
        advice = "For its options, call dt_cnt.add_cnt in the factory."
        raise UserError(f"Cannot add CNT to {part}. {error} {advice}") from None


def build_optimiser(settings: Any, model: nn.Module) -> torch.optim.Optimizer | None:
    """Return the user's own, if any. Each group keeps its share of the schedule's rate."""
    if ":" not in settings.name:
        return None
    optimiser = build(settings.name, torch.optim.Optimizer, model, settings.lr, args=settings.args)
    for group in optimiser.param_groups:
        group["lr_factor"] = float(group["lr"]) / settings.lr
    return optimiser


def build_loss(settings: LossSettings, spec: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    if settings.name is None:
        return None
    own = build(settings.name, Callable, spec, args=settings.args)
    if isinstance(own, nn.Module) and any(True for _ in own.parameters()):
        raise UserError(f"{settings.name} has parameters, which nothing would train or save.")

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        losses = (own.to(outputs.device) if isinstance(own, nn.Module) else own)(outputs, targets)
        if getattr(losses, "shape", None) != outputs.shape[:1]:
            raise UserError(
                f"{settings.name} must give a loss for each row, as reduction='none' does."
            )
        return losses

    return loss


def check_given(
    run: object,
    given: Mapping[str, Any],
    names: Mapping[str, str | None],
    fingerprints: Mapping[str, str],
    as_object: bool = False,
) -> None:
    """Before a saved model is built, check that the user has named the parts that it had."""
    for key, part in given.items():
        if key in fingerprints and part is None:
            raise UserError(
                f"{run} has a part of your own, and a run folder never causes an import. "
                f"Pass {PARTS[key]} {names[key]}."
            )
        if key not in fingerprints and part is not None and not as_object:
            raise UserError(f"{run} was trained without {PARTS[key]} MODULE:FACTORY. Leave it out.")
        if key in fingerprints and isinstance(part, str) and fingerprint(part) != fingerprints[key]:
            say(f"The code of {part} is not what {run} was trained with, so it may act otherwise.")


def _is_own(thing: Any, package: str) -> bool:
    module = thing if inspect.ismodule(thing) else sys.modules.get(thing.__module__)
    top, file = getattr(module, "__name__", "").partition(".")[0], getattr(module, "__file__", None)
    if top == package:
        return True
    return top != "dt_cnt" and file is not None and not file.startswith(_library_folders())


def _reached(thing: Any, package: str, seen: set[int]) -> Iterator[object]:
    """Yield the code of a function or class, and all of the user's that it names."""
    thing = inspect.unwrap(thing) if inspect.isfunction(thing) else thing
    if isinstance(thing, partial | dict | list | tuple) and id(thing) not in seen:
        seen.add(id(thing))
        inner = [thing.func, *thing.args, thing.keywords] if isinstance(thing, partial) else thing
        for item in inner.values() if isinstance(inner, dict) else inner:
            if callable(item) or isinstance(item, dict):
                yield from _reached(item, package, seen)
    if not (inspect.isfunction(thing) or inspect.isclass(thing) or inspect.ismodule(thing)):
        yield plain(thing)
    elif id(thing) not in seen and _is_own(thing, package):
        seen.add(id(thing))
        with suppress(OSError, TypeError, SyntaxError):  # typed at a prompt, or a lambda
            tree = ast.parse(textwrap.dedent(inspect.getsource(thing)))
            yield ast.unparse(tree)
            names = vars(thing if inspect.ismodule(thing) else sys.modules[thing.__module__])
            for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}):
                if name in names and not name.startswith("__"):
                    yield from _reached(names[name], package, seen)
            return
        yield plain(thing)


def fingerprint(name: str) -> str:
    """Hash what the part does: its code, and the functions, classes and constants that it names.

    Comments, layout and the rest of its file leave it the same.
    """
    package = name.partition(":")[0].partition(".")[0]
    return hashlib.sha256(repr(list(_reached(find(name), package, set()))).encode()).hexdigest()
