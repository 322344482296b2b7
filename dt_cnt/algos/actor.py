"""Choosing the next action in a batch of episodes.

Rollouts, `load_policy` and the ONNX export all run an `Actor`, so all three act alike. An actor
holds no state itself: each call takes the episodes' state, and returns the next one.

Shapes: N is the number of episodes, A the number of actions and H the length of a chunk.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.noise import Hint
from dt_cnt.cnt.sampling import denoise
from dt_cnt.cnt.targets import Real
from dt_cnt.data.spaces import MASK, Nest, mapped
from dt_cnt.data.step_table import flat
from dt_cnt.models.spec import ActionCoder, Spec

State = dict[str, Nest]  # each tensor is (N, ...)


@dataclass(frozen=True)
class ActorOptions:
    """How actions are chosen in a rollout."""

    temperature: float = 1.0  # 0 is greedy
    epsilon: float = 0.0  # the probability of a random discrete action
    sample_steps: int = 1  # denoising steps for a continuous action
    execute: int = 1  # how many actions of each chunk are carried out
    clip_rewards: bool = False  # the return-to-go falls by the clipped reward
    lowest_target: float | None = None  # the return-to-go never falls below this
    folded: bool = False  # the hint's noise is fixed at its mean, zero
    # Logits are multiplied by a factor that rises from 1 to `sharpen` as the target return rises
    # through `target_span`. Without a span, the factor is always `sharpen`.
    sharpen: float = 1.0
    target_span: tuple[float, float] | None = None
    # An episode that asks for `shifted_target` has a linear function of its first observation added
    # to that target. `start_shift` holds the function's constant and then its weights.
    shifted_target: float = 0.0
    start_shift: tuple[float, ...] = ()


class Actor(nn.Module):
    """A subclass defines `outputs`. This class tracks the return-to-go and the history."""

    start_shift: Tensor

    def __init__(self, model: nn.Module, spec: Spec, options: ActorOptions) -> None:
        super().__init__()
        self.register_buffer("start_shift", torch.tensor(options.start_shift, dtype=torch.float64))
        self.model, self.spec, self.options, self.coder = model, spec, options, ActionCoder(spec)

    def outputs(self, state: State, observation: Nest, target: Tensor, noise: Tensor) -> Tensor:
        """Return logits (N, A), or continuous actions (N, A) in the model's units."""
        raise NotImplementedError

    def forward(
        self,
        state: State,
        observation: Nest,
        reward: Tensor,  # (N,): what `last_action` earned
        last_action: Tensor,
        noise: Tensor,  # (N, 2, H * A): the hint's noise, and a Gaussian head's
        mask: Tensor | None = None,  # (N, A): allowed actions, if the observation does not say
    ) -> tuple[Tensor, State]:
        """Return action probabilities (N, A) or continuous actions, and the next state.

        An episode's first state has "remaining", its target return, and "steps", which is zero.
        """
        state, options = dict(state), self.options
        remaining = state["remaining"] - (reward.clamp(-1, 1) if options.clip_rewards else reward)
        if options.start_shift:
            remaining = remaining + self._target_shift(state, observation)
        if options.lowest_target is not None:
            remaining = remaining.clamp(min=options.lowest_target)
        if options.sharpen != 1:
            state["target"] = remaining.where(state["steps"] == 0, state.get("target", remaining))
        if "actions" in state:  # the action that was taken replaces the last step's placeholder
            taken = self.coder.encode(last_action) if self.spec.continuous else last_action
            state["actions"] = torch.cat([state["actions"][:, :-1], taken[:, None]], 1)
        state |= {"remaining": remaining, "steps": state["steps"] + 1}
        if (size := self.spec.spaces.stack) > 1:  # Atari's frame stack starts as black frames
            frame = observation.unsqueeze(1)
            older = state.get("stack", frame.new_zeros(len(frame), size, *frame.shape[2:]))
            observation = state["stack"] = torch.cat([older[:, 1:], frame], 1)
        outputs = self.outputs(state, observation, remaining.float(), noise)
        if self.spec.continuous:
            return self.coder.decode(outputs), state
        mask = observation[MASK] != 0 if self.spec.spaces.has_mask else mask
        allowed = torch.ones_like(outputs).bool() if mask is None else mask
        return self._probabilities(self._sharpened(outputs, state), allowed), state

    def remember(self, state: State, name: str, newest: Nest) -> Nest:
        """Add a step to the history of that name, and return its last K steps (N, K, ...).

        The newest step is last. Copies of an episode's first step pad the window at the start.
        """

        def shifted(new: Tensor, old: Tensor) -> Tensor:
            window = torch.cat([old[:, 1:], new[:, None]], 1)
            if torch.compiler.is_exporting():  # an export's history starts as zeros
                return window.where((state["steps"] > 1).view(-1, *[1] * new.ndim), new[:, None])
            return window

        def repeated(new: Tensor) -> Tensor:
            return torch.stack([new] * self.spec.model.context, 1)

        started = name in state
        state[name] = mapped(shifted, newest, state[name]) if started else mapped(repeated, newest)
        return state[name]

    def placeholder_action(self, target: Tensor) -> Tensor:
        """Return zeros to stand for the action that is being chosen. No output can see them."""
        zeros = target.new_zeros(len(target), self.spec.num_actions)
        return zeros if self.spec.continuous else zeros[:, 0].long()

    def hint_noise(self, noise: Tensor) -> Tensor:
        return noise[:, 0] * (0 if self.options.folded else 1)

    def draw(
        self,
        predict: Callable[[Hint | None], Tensor],
        noise: Tensor,
        mean: Tensor | float = 0.0,
        std: Tensor | float = 1.0,
    ) -> Tensor:
        """Return logits (N, H, A), or sampled continuous actions (N, H, A).

        `predict` maps the newest step's hint, with t (N, 1) and y (N, 1, H * A), to the model's
        outputs (N, H, ...). A continuous action is `mean + std * output`.
        """
        spec, options, target = self.spec, self.options, self.spec.target
        if isinstance(target, Real) and options.sample_steps > 1:

            def clean(hint: Hint) -> Tensor:
                clipped = self.coder.decode(mean + std * target.choose(predict(hint)))
                return ((self.coder.encode(clipped) - mean) / std).flatten(1)[:, None]

            drawn = denoise(clean, noise[:, :1], options.sample_steps, spec.cnt)
            return mean + std * drawn[:, 0].unflatten(-1, (spec.model.chunk, -1))
        # In one step the hint is pure noise, at level t = 1, so it says nothing of the action.
        y = self.hint_noise(noise)[:, None]
        outputs = predict(Hint(torch.ones_like(y[..., 0]), y) if spec.cnt.conditional else None)
        if not isinstance(target, Real):
            return outputs
        z = options.temperature * noise[:, 1].unflatten(-1, (spec.model.chunk, -1))
        return mean + std * target.draw(outputs, z)

    def _target_shift(self, state: State, observation: Nest) -> Tensor:
        """Raise the default target for an easy start, and lower it for a hard one."""
        default = self.options.shifted_target
        is_default = (state["remaining"] - default).abs() <= 1e-6 * abs(default)  # as a float32
        values = flat(self.spec.spaces.observation, observation).double()
        shift = self.start_shift[0] + (values * self.start_shift[1:]).sum(1)
        return shift * (is_default & (state["steps"] == 0))

    def _sharpened(self, logits: Tensor, state: State) -> Tensor:
        """Sharpen for high targets only: a policy meets a low one by copying mistakes."""
        if (factor := self.options.sharpen) == 1 or self.options.target_span is None:
            return logits * factor
        low, high = self.options.target_span
        share = ((state["target"].float() - low) / (high - low)).clamp(0, 1)
        return logits * (1 + (factor - 1) * share.unsqueeze(-1))

    def _probabilities(self, logits: Tensor, allowed: Tensor) -> Tensor:
        options, logits = self.options, logits.masked_fill(~allowed, -torch.inf)
        if options.temperature:
            policy = ((logits - logits.amax(-1, True)) / options.temperature).softmax(-1)
        else:
            policy = F.one_hot(logits.argmax(-1), self.spec.num_actions).float()
        uniform = allowed / allowed.sum(-1, keepdim=True)
        return (1 - options.epsilon) * policy + options.epsilon * uniform


class MarkovActor(Actor):
    """The actor of a policy that reads only the current state."""

    def __init__(
        self,
        model: nn.Module,
        spec: Spec,
        options: ActorOptions,
        act: Callable[[nn.Module, Nest], Tensor],
    ) -> None:
        super().__init__(model, spec, options)
        self.act = act

    def outputs(self, state: State, observation: Nest, target: Tensor, noise: Tensor) -> Tensor:
        return self.act(self.model, observation)
