"""Predicting the data's actions from a window of steps: `dt`, `bc`, and any model of one's own."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from dt_cnt.algos.actor import Actor, State, Style
from dt_cnt.algos.base import Algorithm
from dt_cnt.algos.dt import DecisionTransformer
from dt_cnt.algos.spec import Spec
from dt_cnt.cnt.noise import Hint
from dt_cnt.cnt.sampling import denoise
from dt_cnt.cnt.targets import Real
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.data.windows import Batch
from dt_cnt.errors import UserError
from dt_cnt.nn.transformer import Memory


def called(call: Callable[..., Any], spec: Spec, *inputs: Nest, hint: Hint | None) -> Tensor:
    """Call a model. One's own need not take a hint unless the method gives one."""
    outputs = call(*inputs, **({} if hint is None else {"hint": hint}))
    expected = (*inputs[0].shape, spec.num_outputs)
    if not isinstance(outputs, Tensor) or outputs.shape != expected:
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise UserError(f"The model must return logits of shape {expected}, not {found}.")
    return outputs.float()


class Imitation(Algorithm):
    def build(self) -> nn.Module:
        return DecisionTransformer(self.spec)

    def predict(
        self, model: nn.Module, call: Callable[..., Any], batch: Batch, hint: Hint | None
    ) -> tuple[Tensor, Tensor]:
        outputs = called(call, self.spec, *batch[:4], hint=hint)
        losses = self.loss(outputs.flatten(0, 1), batch.actions.flatten(0, 1))
        return outputs, losses.view(batch.mask.shape)

    def actor(self, model: nn.Module, style: Style) -> Actor:
        return WindowActor(model, self.spec, style)


def in_two_parts(model: nn.Module) -> bool:
    """Say whether a call of the model is just `decide` after a stock encoder."""
    if not isinstance(model, DecisionTransformer):
        return False
    stock = all(
        getattr(type(model), name) is getattr(DecisionTransformer, name)
        for name in ("forward", "decide")
    )
    hooked = model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model)
    own_encoder = not type(model.encoder).__module__.startswith(
        ("dt_cnt.", "torch.nn.modules.sparse")
    )
    return stock and not hooked and not own_encoder


class WindowActor(Actor):
    def __init__(self, model: nn.Module, spec: Spec, style: Style) -> None:
        super().__init__(model, spec, style)
        self.split = in_two_parts(model)

    def _guesser(self, state: State, seen: Nest, target: Tensor) -> Callable[[Hint | None], Tensor]:
        """Bring the windows up to date. Return the newest step's outputs, given its hint."""
        spec, push, step = self.spec, self.history.push, self.history.newest(state)
        returns = push(state, "returns", target)
        # The newest action is a placeholder, which no output of this step can see.
        blank = target.new_zeros(len(target), spec.num_actions)
        actions = push(state, "actions", blank if spec.continuous else blank[:, 0].long())
        first_step = state["steps"] - 1 - step
        if self.split:  # a step's features stay the same while it is in the window
            model, memory = cast(DecisionTransformer, self.model), Memory()
            features = push(state, "features", model.encoder(seen))
        else:
            states = mapped(Tensor.contiguous, push(state, "states", seen))

        def guess(newest: Hint | None) -> Tensor:
            if self.split and memory.kept and newest:
                return model.reconsider(Hint(newest.t[:, None], newest.y[:, None]), memory)[:, 0]
            hint = newest and Hint(
                torch.ones_like(returns).index_copy(1, step, newest.t[:, None]),
                state["noise"].index_copy(1, step, newest.y[:, None]),
            )
            if self.split:
                kept = memory if self.style.sample_steps > 1 else None
                return model.decide(returns, features, actions, first_step, hint, step, kept)[:, 0]
            outputs = called(self.model, spec, returns, states, actions, first_step, hint=hint)
            return outputs.index_select(1, step)[:, 0]

        return guess

    def outputs(self, state: State, seen: Nest, target: Tensor, noise: Tensor) -> Tensor:
        spec, style, guess, hint = self.spec, self.style, self._guesser(state, seen, target), None
        if spec.cnt.conditional:
            hint = Hint(torch.ones_like(target), noise[:, 0] * (0 if style.folded else 1))
            self.history.push(state, "noise", hint.y)
        if not isinstance(kind := spec.target, Real):
            return guess(hint)
        if style.sample_steps == 1:
            return kind.draw(guess(hint), style.temperature * noise[:, 1])

        def clean(noisy: Hint) -> Tensor:
            return self.coder.encode(self.coder.decode(kind.choose(guess(noisy))))  # within bounds

        return denoise(clean, noise[:, 0], style.sample_steps, spec.cnt)
