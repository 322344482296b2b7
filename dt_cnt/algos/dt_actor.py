"""How a Decision Transformer acts: it reads the episode's last K steps, or fewer at the start."""

from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.algos.actor import Actor, ActorOptions, State
from dt_cnt.algos.contract import call_model
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.models.gpt_speedups import KVCache
from dt_cnt.models.spec import Spec


class DtActor(Actor):
    model: Any

    def __init__(
        self, model: nn.Module, spec: Spec, options: ActorOptions, cache_features: bool
    ) -> None:
        """With `cache_features`, each state is encoded once, and the history keeps the result."""
        super().__init__(model, spec, options)
        self.cache_features = cache_features

    def outputs(self, state: State, observation: Nest, target: Tensor, noise: Tensor) -> Tensor:
        length = state["steps"][:1].clamp(max=self.spec.model.context)  # episodes start together
        step, first_step = length - 1, state["steps"] - length
        real_steps = _real_steps(length, self.spec.model.context)

        def window(name: str, newest: Nest) -> Nest:
            return mapped(lambda steps: steps[:, real_steps], self.remember(state, name, newest))

        returns = window("returns", target)
        actions = window("actions", self.placeholder_action(target))
        if self.cache_features:
            features, cache = window("features", self.model.encoder(observation)), KVCache()
        else:
            states = mapped(Tensor.contiguous, window("states", observation))
        if self.spec.cnt.conditional:  # an earlier step keeps the pure noise that it had
            noises = window("noise", self.hint_noise(noise))

        def predict(newest: Hint | None) -> Tensor:
            if newest and self.cache_features and cache.by_block:
                return self.model.decide_again(newest, cache)
            hint = newest and Hint(
                torch.ones_like(returns).index_copy(1, step, newest.t),
                noises.index_copy(1, step, newest.y),
            )
            if self.cache_features:
                to_fill = cache if self.options.sample_steps > 1 else None
                return self.model.decide(
                    returns, features, actions, first_step, hint, step, to_fill
                )
            inputs = returns, states, actions, first_step
            return call_model(self.model, self.spec, *inputs, hint=hint).index_select(1, step)

        return self.draw(predict, noise)[:, 0]


def _real_steps(length: Tensor, context: int) -> slice | Tensor:
    """Return the index that takes the last `length` steps out of a window of the history.

    An export needs fixed shapes, so there the padding is moved behind the real steps instead.
    """
    if torch.compiler.is_exporting():
        return (torch.arange(context) + context - length) % context
    return slice(context - int(length), None)
