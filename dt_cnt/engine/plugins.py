"""Plugins: a user's model, encoder, optimiser, loss or algorithm, named `package.module:object`.

A plugin is imported only when a command, a study or a call names it. A name in a run folder is
never imported, since loading a file must not run code.
"""

import importlib
import os
import traceback
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.cnt.adapter import with_recipe
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.engine import source_files
from dt_cnt.errors import UserError, suggestion
from dt_cnt.progress import say
from dt_cnt.runtime import limits
from dt_cnt.settings.common import PLUGIN_FLAGS, PLUGIN_NAME, LossSettings


def _failure(what: str, error: Exception) -> UserError:
    """Say in one line where the user's code failed."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if os.path.isfile(f.filename)]
    others = (*source_files.library_folders(), os.path.dirname(__file__))
    frames = [f for f in frames if not f.filename.startswith(others)]
    where = f" at line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""
    return UserError(f"{what}{where}: {type(error).__name__}: {' '.join(str(error).split())}")


def find(name: str) -> Callable[..., Any]:
    if not PLUGIN_NAME.fullmatch(name):
        raise UserError(f"{name!r} should name a plugin as package.module:object.")
    module_name, _, path = name.partition(":")
    source_files.look_here()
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
        raise UserError(f"{name} must be a class or a function that builds the plugin.")
    return found


def build(
    plugin: str | Callable[..., Any],
    kind: Any,
    *given: Any,
    args: Mapping[str, Any],
    name: str = "",
) -> Any:
    """Call the plugin's factory, which must return an instance of `kind`."""
    factory = find(plugin) if isinstance(plugin, str) else plugin
    plugin = name or str(plugin)
    try:
        made = factory(*given, **args)
    except Exception as error:
        if limits.ran_out(error):
            raise
        raise _failure(f"Building {plugin} failed", error) from error
    if not isinstance(made, kind):
        raise UserError(f"{plugin} must return a {kind.__name__}, not {type(made).__name__}.")
    return made


def build_model(
    plugin: str | Callable[..., Any], spec: Any, args: Mapping[str, Any], targets: int, cnt: Recipe
) -> nn.Module:
    """A model whose `forward` takes no hint gets CNT through `add_cnt`."""
    model = build(plugin, nn.Module, spec, args=args)
    try:
        return with_recipe(model, targets, cnt)
    except ValueError as error:
        advice = "For its options, call dt_cnt.add_cnt in the factory."
        raise UserError(f"Cannot add CNT to {plugin}. {error} {advice}") from None


def build_optimiser(settings: Any, model: nn.Module) -> torch.optim.Optimizer | None:
    """Return the plugin optimiser, or None if the settings name a built-in one."""
    if ":" not in settings.name:
        return None
    optimiser = build(settings.name, torch.optim.Optimizer, model, settings.lr, args=settings.args)
    return scheduled(optimiser, settings.lr)


def scheduled(optimiser: torch.optim.Optimizer, lr: float) -> torch.optim.Optimizer:
    """Record each group's learning rate as a factor, so that the schedule keeps their ratios."""
    for group in optimiser.param_groups:
        group["lr_factor"] = float(group["lr"]) / lr
    return optimiser


def build_loss(settings: LossSettings, spec: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    if settings.name is None:
        return None
    user_loss = build(settings.name, Callable, spec, args=settings.args)
    if isinstance(user_loss, nn.Module) and any(True for _ in user_loss.parameters()):
        raise UserError(f"{settings.name} has parameters, which nothing would train or save.")

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        losses = (user_loss.to(outputs.device) if isinstance(user_loss, nn.Module) else user_loss)(
            outputs, targets
        )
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
    """Before a saved model is built, check that the user has named the plugins that it had."""
    for key, plugin in given.items():
        if key in fingerprints and plugin is None:
            raise UserError(
                f"{run} was trained with a plugin, and a run folder never causes an import. "
                f"Pass {PLUGIN_FLAGS[key]} {names[key]}."
            )
        if key not in fingerprints and plugin is not None and not as_object:
            raise UserError(
                f"{run} was trained without {PLUGIN_FLAGS[key]} MODULE:FACTORY. Leave it out."
            )
        if (
            key in fingerprints
            and isinstance(plugin, str)
            and fingerprint(plugin) != fingerprints[key]
        ):
            say(
                f"The code of {plugin} is not what {run} was trained with, so it may act otherwise."
            )


def module_of(name: str) -> str:
    return name.partition(":")[0]


def fingerprint(name: str) -> str:
    """Hash the plugin's file, and every file of the user's that it imports."""
    find(name)
    return source_files.fingerprint([module_of(name)]) or name
