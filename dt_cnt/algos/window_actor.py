"""Play for a model that reads a window of steps."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from dt_cnt.algos.actor import Actor, PlayOptions, State
from dt_cnt.cnt.noise import Hint
from dt_cnt.cnt.sampling import denoise
from dt_cnt.cnt.targets import Real
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.errors import UserError
from dt_cnt.models.gpt import KVCache
from dt_cnt.models.spec import Spec


def called(call: Callable[..., Any], spec: Spec, *inputs: Nest, hint: Hint | None) -> Tensor:
    """Call a model. One's own need not take a hint unless the method gives one."""
    outputs = call(*inputs, **({} if hint is None else {"hint": hint}))
    expected = (*inputs[0].shape, spec.num_outputs)
    newest = (expected[0], 1, expected[2]) if spec.model.plans else None
    if not isinstance(outputs, Tensor) or outputs.shape not in (expected, newest):
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise UserError(f"The model must return logits of shape {expected}, not {found}.")
    return outputs.float()


class WindowActor(Actor):
    def __init__(self, model: nn.Module, spec: Spec, options: PlayOptions, split: bool) -> None:
        super().__init__(model, spec, options)
        self.split = split

    def _guesser(self, state: State, seen: Nest, target: Tensor) -> Callable[[Hint | None], Tensor]:
        """Bring the windows up to date. Return the newest step's outputs, given its hint."""
        spec, push, step = self.spec, self.history.push, self.history.newest(state)
        returns = push(state, "returns", target)
        # The newest action is a placeholder, which no output of this step can see.
        blank = target.new_zeros(len(target), spec.num_actions)
        actions = push(state, "actions", blank if spec.continuous else blank[:, 0].long())
        first_step = state["steps"] - 1 - step
        if self.split:  # a step's features stay the same while it is in the window
            model, memory = cast(Any, self.model), KVCache()
            features = push(state, "features", model.encoder(seen))
        else:
            states = mapped(Tensor.contiguous, push(state, "states", seen))

        def guess(newest: Hint | None) -> Tensor:
            if self.split and memory.kept and newest:
                return model.decide_again(Hint(newest.t[:, None], newest.y[:, None]), memory)[:, 0]
            hint = newest and Hint(
                torch.ones_like(returns).index_copy(1, step, newest.t[:, None]),
                state["noise"].index_copy(1, step, newest.y[:, None]),
            )
            if self.split:
                kept = memory if self.options.sample_steps > 1 else None
                return model.decide(returns, features, actions, first_step, hint, step, kept)[:, 0]
            outputs = called(self.model, spec, returns, states, actions, first_step, hint=hint)
            return outputs.index_select(1, step)[:, 0]

        return guess

    def outputs(self, state: State, seen: Nest, target: Tensor, noise: Tensor) -> Tensor:
        spec, options, hint = self.spec, self.options, None
        guess = self._guesser(state, seen, target)
        if spec.cnt.conditional:
            hint = Hint(torch.ones_like(target), noise[:, 0] * (0 if options.folded else 1))
            self.history.push(state, "noise", hint.y)
        if not isinstance(kind := spec.target, Real):
            return guess(hint)
        if options.sample_steps == 1:
            return kind.draw(guess(hint), options.temperature * noise[:, 1])

        def clean(noisy: Hint) -> Tensor:
            return self.coder.encode(self.coder.decode(kind.choose(guess(noisy))))  # within bounds

        return denoise(clean, noise[:, 0], options.sample_steps, spec.cnt)
