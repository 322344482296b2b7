"""Checks of what an algorithm's methods return, so that a plugin's mistake gets a clear error."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.models.spec import Spec


def call_model(model: Callable[..., Any], spec: Spec, *inputs: Nest, hint: Hint | None) -> Tensor:
    """Call a sequence model, and check the shape of its outputs. Without CNT it gets no `hint`."""
    outputs = model(*inputs, **({} if hint is None else {"hint": hint}))
    expected = (*inputs[0].shape, spec.num_outputs)
    newest_only = (expected[0], 1, expected[2]) if spec.model.algorithm.chunked else None
    if not isinstance(outputs, Tensor) or outputs.shape not in (expected, newest_only):
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise UserError(f"The model must return logits of shape {expected}, not {found}.")
    return outputs.float()


def require_episodes(store: Store) -> None:
    if store.shuffled:
        raise UserError(
            f"The rows of {store.path} are shuffled: their next observations are not the rows "
            "that follow. A sequence model needs episodes; an algorithm with a critic does not."
        )


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def check_optimisers(trained: Any) -> None:
    if not (isinstance(trained, Mapping) and trained):
        raise UserError(
            'optimisers() must return a dict such as {"actor": model.actor}, '
            f"not {'an empty one' if trained == {} else _described(trained)}."
        )
    for phase, part in trained.items():
        if not isinstance(part, nn.Module | torch.optim.Optimizer):
            raise UserError(
                f"optimisers() must give a module or an optimiser for {phase!r}, "
                f"not {_described(part)}."
            )
        if isinstance(part, nn.Module) and not any(p.requires_grad for p in part.parameters()):
            raise UserError(f"The module that the phase {phase!r} trains has no trainable weights.")


def check_phases(phases: Any, known: Iterable[str]) -> None:
    if isinstance(phases, str) or not isinstance(phases, Iterable):
        raise UserError(f"phases() must return a list of names, not {phases!r}.")
    for name in (name for phase in phases for name in str(phase).split("+")):
        if name not in known:
            raise UserError(
                f"phases() names {name!r}, but optimisers() has only {', '.join(map(repr, known))}."
            )


def check_losses(losses: Any, shape: torch.Size) -> None:
    if not (isinstance(losses, Mapping) and losses):
        empty = isinstance(losses, Mapping)
        raise UserError(
            'losses() must return a dict of named losses, such as {"actor": loss}, '
            f"not {'an empty one' if empty else _described(losses)}."
        )
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.shape != shape:
            raise UserError(
                f"The loss {name!r} needs a value for each step, {tuple(shape)}, "
                f"not {_described(loss)}."
            )


def check_gradients(phase: str, total: Tensor, weights: list[Tensor]) -> None:
    """Refuse a phase whose losses would leave all of its weights as they are."""
    gradients = total.requires_grad and torch.autograd.grad(total, weights, allow_unused=True)
    if not gradients or all(gradient is None for gradient in gradients):
        raise UserError(
            f"No loss of the phase {phase!r} has a gradient for the weights that it trains. Look "
            "for a detach() or a no_grad() too many, or another module in optimisers()."
        )


def check_outputs(outputs: Any, shape: tuple[int, ...], continuous: bool) -> None:
    if not (isinstance(outputs, Tensor) and outputs.shape == shape and outputs.is_floating_point()):
        what = "a value for each of an action's" if continuous else "a logit for each of the"
        raise UserError(
            f"act() must return {what} {shape[-1]} {'dimensions' if continuous else 'actions'}: "
            f"floats of shape {shape}, not {_described(outputs)}."
        )
