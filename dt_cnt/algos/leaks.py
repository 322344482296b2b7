"""Checks of a user's sequence model before training: its signature, and that it is causal."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dt_cnt.algos.contract import call_model
from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.noise import Hint
from dt_cnt.cnt.norms import mixes_examples
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.data.windows import Batch
from dt_cnt.engine.checkpoints import unwrapped
from dt_cnt.errors import UserError
from dt_cnt.models.spec import Spec
from dt_cnt.progress import say
from dt_cnt.runtime.seeds import seeded

RETURNS, STATES, ACTIONS, NOISY_ACTIONS = 0, 1, 2, 5  # positions among a model's inputs
TOLERANCE = 1e-4  # of the largest logit; rounding stays well below it


def check_signature(model: nn.Module, cnt: Recipe) -> None:
    """Refuse a model that cannot be called as the trainer will call it."""
    hint = {"hint": None} if cnt.conditional else {}
    try:
        inspect.signature(unwrapped(model).forward).bind(None, None, None, None, **hint)
    except TypeError:
        raise UserError(
            f"With method {cnt.method}, the model's forward must take (returns_to_go, states, "
            f"actions, first_step{', hint' if hint else ''})."
        ) from None
    embeddings = [module for module in model.modules() if isinstance(module, HintEmbedding)]
    if cnt.gate and any(not e.gate or tuple(e.betas) != cnt.betas for e in embeddings):
        raise UserError(
            f"This run has cnt.gate, so build the model's HintEmbedding with gate=True and "
            f"betas={cnt.betas}, or set cnt.gate=false."
        )


@contextmanager
def _as_if_trained(model: nn.Module) -> Iterator[None]:
    """Randomise for a while the weights that start at zero, since they would hide a leak."""
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    modes = [(module, module.training) for module in model.modules()]
    try:
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.requires_grad and not parameter.any():
                parameter.normal_(std=0.1)
        for module, _ in modes:  # BatchNorm's batch statistics would look like a leak
            module.training = not mixes_examples(module) or any(module.children())
        yield
    finally:
        model.load_state_dict(before)
        for module, mode in modes:
            module.training = mode


def _altered(steps: Tensor, first: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.cat([steps[:, :first], change(steps[:, first:])], 1)


def _different(steps: Tensor, choices: int) -> Tensor:
    if steps.dtype == torch.uint8:
        return torch.randint_like(steps, 256)
    if steps.is_floating_point():
        return steps + (1 + steps.abs()) * torch.randn_like(steps)
    return (steps + 1) % choices


@torch.no_grad()
def check_leaks(model: nn.Module, spec: Spec, batch: Batch) -> None:
    """Refuse a model whose logits depend on their own action or on a later step.

    Such a model gets a very low loss, and then acts badly. Each input is changed from some step
    onwards, and the earlier logits must stay the same.
    """
    model, device, (count, length) = unwrapped(model), batch.mask.device, batch.mask.shape

    def logits(inputs: list[Nest]) -> Tensor:
        hint = Hint(*inputs[4:]) if spec.cnt.conditional else None
        with seeded(device, "the same dropout"):
            return call_model(model, spec, *inputs[:4], hint=hint)

    def changed(which: int, first: int) -> list[Nest]:
        space = spec.spaces.observation if which == STATES else spec.spaces.action

        def change(steps: Tensor, choices: int) -> Tensor:
            return _altered(steps, first, lambda later: _different(later, choices))

        nest = mapped(lambda steps, part: change(steps, part.n), inputs[which], space.nest)
        return [nest if index == which else one for index, one in enumerate(inputs)]

    with seeded(device, "leaks"):
        levels = torch.full((count, length), 0.1, device=device)
        inputs = [*batch[:4], levels, torch.randn(count, length, spec.num_actions, device=device)]
        if any(map(nn.parameter.is_lazy, model.parameters())):
            logits(inputs)  # which gives them their shapes
        with _as_if_trained(model):
            unchanged = logits(inputs)

            def moves(which: int, first: int, upto: int) -> bool:
                gap = (logits(changed(which, first)) - unchanged)[:, : upto + 1].abs().max()
                return bool(gap > TOLERANCE * unchanged.abs().max())

            if spec.cnt.conditional and torch.equal(logits(changed(NOISY_ACTIONS, 0)), unchanged):
                say("The model's logits do not depend on its hint, so this run trains without CNT.")
            if moves(RETURNS, length, length):
                say("The model's logits differ between equal calls, so leaks cannot be checked.")
                return
            forbidden = {
                ACTIONS: "its own action, or a later one",
                RETURNS: "a later return-to-go",
                STATES: "a later state",
                NOISY_ACTIONS: "a later step's hint",
            }
            for step in sorted({0, length // 2, max(length - 2, 0), length - 1}):
                for which, what in forbidden.items():
                    if moves(which, step if which == ACTIONS else step + 1, step):
                        raise UserError(
                            f"The model leaks: logit {step} or an earlier one sees {what}. Logit k "
                            "may read returns and states up to step k, and actions before it."
                        )
