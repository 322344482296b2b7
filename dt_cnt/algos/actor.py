"""One step of play for a batch of games. Rollouts, `load_policy` and the export all run this."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.data.spaces import MASK, Nest, mapped
from dt_cnt.data.step_table import flat
from dt_cnt.models.spec import ActionCoder, Spec

State = dict[str, Nest]  # each tensor is (games, ...)


@dataclass(frozen=True)
class PlayOptions:
    """What is chosen at play."""

    temperature: float = 1.0  # 0 is greedy
    epsilon: float = 0.0  # chance of a random discrete action
    sample_steps: int = 1
    execute: int = 1  # actions of a chunk that are carried out
    clip_rewards: bool = False  # the target falls by clipped rewards
    lowest_target: float | None = None
    folded: bool = False  # the hint's noise is fixed at its mean, zero
    sharpen: float = 1.0  # the logits' factor at the second of these targets; it is 1 at the first
    target_span: tuple[float, float] | None = None  # None: at any target
    # That target is moved by a linear function of the first observation: a constant, then weights.
    shifted_target: float = 0.0
    start_shift: tuple[float, ...] = ()


class History:
    """How a state holds its last K steps: in windows (games, up to K, ...), the newest last."""

    def __init__(self, context: int) -> None:
        self.context = context

    def push(self, state: State, name: str, newest: Nest) -> Nest:
        """Add a step to the window of that name, and return it."""
        new = mapped(lambda step: step.unsqueeze(1), newest)
        if name in state and (kept := self.context - 1):
            new = mapped(lambda old, step: torch.cat([old[:, -kept:], step], 1), state[name], new)
        state[name] = new
        return new

    def newest(self, state: State) -> Tensor:
        """Return the place (1,) of the newest step."""
        return (state["steps"][:1] - 1).clamp(0, self.context - 1)


class Filled(History):
    """Windows that are always full: a game's first step stands for those before it."""

    def push(self, state: State, name: str, newest: Nest) -> Nest:
        def pushed(new: Tensor, old: Tensor) -> Tensor:
            first = (state["steps"] == 1).view(-1, *[1] * new.ndim)
            return torch.where(first, new[:, None], torch.cat([old[:, 1:], new[:, None]], 1))

        blank = mapped(lambda new: new.new_zeros(len(new), self.context, *new.shape[1:]), newest)
        state[name] = mapped(pushed, newest, state.get(name, blank))
        return state[name]

    def newest(self, state: State) -> Tensor:
        return torch.full_like(state["steps"][:1], self.context - 1)


class Actor(nn.Module):
    """A subclass says what the model makes of a state. All else is here."""

    start_shift: Tensor

    def __init__(self, model: nn.Module, spec: Spec, options: PlayOptions) -> None:
        super().__init__()
        self.register_buffer("start_shift", torch.tensor(options.start_shift, dtype=torch.float64))
        self.model, self.spec, self.options = model, spec, options
        self.coder, self.history = ActionCoder(spec), History(spec.model.context)

    def outputs(self, state: State, seen: Nest, target: Tensor, noise: Tensor) -> Tensor:
        """Return the logits (games, A), or a continuous action in the model's units."""
        raise NotImplementedError

    def forward(
        self,
        state: State,
        observation: Nest,
        reward: Tensor,
        last: Tensor,
        noise: Tensor,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Return probabilities (games, A) or continuous actions, and the next state.

        A game's first state has "remaining", its target, and "steps", zero. `reward` followed the
        action `last`. `noise` (games, 2, H * A) is for the hint, and for a Gaussian's draw.
        `mask` (games, A) is false for forbidden actions, where the observation does not say.
        """
        state, options = dict(state), self.options
        remaining = state["remaining"] - (reward.clamp(-1, 1) if options.clip_rewards else reward)
        if options.start_shift:
            remaining = remaining + self._shift(state, observation)
        if options.lowest_target is not None:
            remaining = remaining.clamp(min=options.lowest_target)
        if options.sharpen != 1:
            first = state["steps"] == 0
            state["target"] = remaining.where(first, state.get("target", remaining))
        if "actions" in state:  # in place of the last step's placeholder
            last = self.coder.encode(last) if self.spec.continuous else last
            state["actions"] = state["actions"].index_copy(
                1, self.history.newest(state), last[:, None]
            )
        state |= {"remaining": remaining, "steps": state["steps"] + 1}
        if (size := self.spec.spaces.stack) > 1:
            frame = observation.unsqueeze(1)
            older = state.get("stack", frame.new_zeros(len(frame), size, *frame.shape[2:]))
            observation = state["stack"] = torch.cat([older[:, 1:], frame], 1)
        outputs = self.outputs(state, observation, remaining.float(), noise)
        if self.spec.continuous:
            return self.coder.decode(outputs), state
        mask = observation[MASK] != 0 if self.spec.spaces.has_mask else mask
        allowed = torch.ones_like(outputs).bool() if mask is None else mask
        return self._chances(self._sharpened(outputs, state), allowed), state

    def _shift(self, state: State, observation: Nest) -> Tensor:
        """An easy start gets a higher default target. An export has that target in float32."""
        default = self.options.shifted_target
        asked = (state["remaining"] - default).abs() <= 1e-6 * abs(default)
        values = flat(self.spec.spaces.observation, observation).double()
        shift = self.start_shift[0] + (values * self.start_shift[1:]).sum(1)
        return shift * (asked & (state["steps"] == 0))

    def _sharpened(self, logits: Tensor, state: State) -> Tensor:
        """A policy meets a low target by the data's stray actions, so only a high one sharpens."""
        if (factor := self.options.sharpen) == 1 or self.options.target_span is None:
            return logits * factor
        low, high = self.options.target_span
        share = ((state["target"].float() - low) / (high - low)).clamp(0, 1)
        return logits * (1 + (factor - 1) * share.unsqueeze(-1))

    def _chances(self, logits: Tensor, allowed: Tensor) -> Tensor:
        options, logits = self.options, logits.masked_fill(~allowed, -torch.inf)
        if options.temperature:
            chances = ((logits - logits.amax(-1, True)) / options.temperature).softmax(-1)
        else:
            chances = F.one_hot(logits.argmax(-1), self.spec.num_actions).float()
        evenly = allowed / allowed.sum(-1, keepdim=True)
        return (1 - options.epsilon) * chances + options.epsilon * evenly


class StateActor(Actor):
    """For a policy that reads the newest state alone."""

    def __init__(
        self,
        model: nn.Module,
        spec: Spec,
        options: PlayOptions,
        act: Callable[[nn.Module, Nest], Tensor],
    ) -> None:
        super().__init__(model, spec, options)
        self.act = act

    def outputs(self, state: State, seen: Nest, target: Tensor, noise: Tensor) -> Tensor:
        return self.act(self.model, seen)
