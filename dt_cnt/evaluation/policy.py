"""Choosing actions with a trained agent, in one game or in many side by side."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dt_cnt.agent import Agent, Factory, load_agent
from dt_cnt.algos.actor import State
from dt_cnt.cnt.noise import draw
from dt_cnt.data.spaces import MASK, Nest, mapped
from dt_cnt.data.units import as_tensor
from dt_cnt.errors import UserError
from dt_cnt.evaluation.eval_config import EvalConfig, changes, eval_config_for
from dt_cnt.runtime.devices import choose_device, computing
from dt_cnt.runtime.seeds import generator


class Histories:
    """The states of games that started together.

    Each game draws its noise and its actions from a generator of its own, so it plays the same
    however many run beside it.
    """

    def __init__(
        self,
        agent: Agent,
        rules: EvalConfig,
        targets: Sequence[float],
        generators: Sequence[torch.Generator],
    ) -> None:
        self.device, self.generators, self.steps = agent.device, list(generators), 0
        self._without_gradients = torch.inference_mode if agent.stock else torch.no_grad
        self.compute = agent.card.compute
        self.actor = agent.algorithm.actor(agent.model, rules.options).to(self.device)
        self.spec, count = self.actor.spec, len(targets)
        self.state: State = {
            "remaining": torch.tensor(targets, dtype=torch.float64, device=self.device),
            "steps": torch.zeros(count, dtype=torch.int64, device=self.device),
        }
        self.last = torch.zeros(count)  # the actions that were taken, in the actor's terms
        self.mask: Tensor | None = None  # for a model whose observations have none
        self.found = torch.zeros(count, 0)  # what the actor made of the last step

    def keep(self, games: list[int]) -> None:
        """Forget all games but these."""
        self.generators, self.last = [self.generators[game] for game in games], self.last[games]
        self.state = mapped(lambda past: past[games], self.state)

    def _noise(self) -> Tensor:
        spec = self.spec
        noise = torch.zeros(len(self.generators), 2, spec.hint_size)
        for own, stream in zip(noise, self.generators, strict=True):
            if spec.cnt.conditional:
                own[0] = draw(own[0].shape, spec.cnt.noise, stream)
            if spec.model.gaussian:
                own[1].normal_(generator=stream)
        return noise

    def observe(self, observations: Nest, rewards: np.ndarray) -> Tensor:
        """Take each game's observation and last raw reward. Return what the actor makes of them."""
        seen = mapped(as_tensor, self.spec.spaces.observation.nest, observations)
        inputs = seen, torch.tensor(rewards), self.last, self._noise()
        sent = (mapped(lambda x: x.to(self.device), nest) for nest in inputs)
        with self._without_gradients(), computing(self.compute, self.device):
            found, self.state = self.actor(self.state, *sent, mask=self.mask)
        self.found, self.steps = found.cpu(), self.steps + 1
        return self.found

    def sample(self, probabilities: Tensor) -> Tensor:
        chance = torch.stack([torch.rand(1, generator=stream) for stream in self.generators])
        reached = probabilities.double().cumsum(-1)  # whose last is not exactly 1
        return (reached[:, :-1] <= chance * reached[:, -1:]).sum(-1)

    def override(self, executed: Any) -> None:
        """Take that as a single game's last action."""
        if not self.steps:
            raise UserError(
                "executed= is the action of the step before, and a game's first has none."
            )
        space = self.spec.spaces.action
        taken = as_tensor(space, space.checked(np.array([executed]), "The executed actions"))
        self.last = taken if space.n else taken.reshape(1, -1)

    def remaining(self, game: int) -> float:
        return float(self.state["remaining"][game])

    def act(self, observations: Nest, rewards: np.ndarray) -> list[Any]:
        found, space = self.observe(observations, rewards), self.spec.spaces.action
        if not found.isfinite().all():
            self.spec.spaces.observation.checked(observations, "The environment's observations")
            if self.spec.spaces.has_mask and not observations[MASK].any(-1).all():
                raise UserError("An action mask forbids every action.")
            raise UserError("The model gave NaN or infinite outputs in play.")
        if self.spec.continuous:
            self.last = found
            actions = found.numpy() + space.origin if space.origin else found.numpy().copy()
            return list(actions.reshape(-1, *space.shape))
        self.last = self.sample(found)
        return list(map(space.choice, self.last.tolist()))


def as_reward(given: Any, whose: str) -> float:
    reward = np.asarray(given)
    if reward.size != 1 or reward.dtype.kind not in "biuf" or not np.isfinite(reward).all():
        raise UserError(f"{whose} reward must be a finite number, not {given}.")
    return float(reward.item())


def play_generator(seed: int) -> torch.Generator:
    return generator(int(seed), "play")


class Policy:
    """An agent for your own loop: `reset` before each game, then `act` once a step."""

    def __init__(self, agent: Agent, rules: EvalConfig) -> None:
        self._agent, self._rules = agent, rules
        self._generator = play_generator(0)
        self._histories: Histories | None = None
        self.game, self.model = getattr(agent.card.environment, "game", ""), agent.model
        self.default_target = rules.default_target or 0.0

    @property
    def probabilities(self) -> np.ndarray:
        """The distribution that the last discrete action was drawn from."""
        if self._histories is None or not self._histories.steps or self._histories.spec.continuous:
            raise UserError("There are probabilities only after act(), and for discrete actions.")
        return self._histories.found[0].numpy().copy()

    def reset(self, target_return: float | None = None, *, seed: int | None = None) -> None:
        """Start a game. As in Gymnasium, the random stream goes on unless a seed is given."""
        target = self.default_target if target_return is None else target_return
        if not math.isfinite(target):
            raise UserError(f"The target return must be a finite number, not {target}.")
        if seed is not None:
            self._generator = play_generator(seed)
        self._histories = Histories(self._agent, self._rules, [float(target)], [self._generator])

    def act(self, frame: Nest, reward: float = 0.0, executed: Any = None, mask: Any = None) -> Any:
        """Return an action for an observation, given the raw reward of the last action.

        On Atari the observation is one 84x84 uint8 frame. A continuous action is a NumPy array.
        A policy of logs takes a dict with their columns' names, and None or NaN where a value is
        missing, if the logs lacked that value at times.
        `executed` is what was really done at the step before, if not what this returned.
        `mask` has a 1 for each discrete action that is allowed now.
        """
        if self._histories is None:
            raise UserError("Call reset(target_return) before act().")
        spaces, self._histories.mask = self._agent.card.spaces, None
        if mask is not None:
            if np.shape(mask) != (spaces.action.n,) or not np.any(mask):
                raise UserError(
                    f"mask= needs a 0 or 1 for each of {spaces.action}, and one 1 at least."
                )
            self._histories.mask = torch.tensor(np.array([mask]) != 0, device=self._agent.device)
            if spaces.has_mask and isinstance(frame, Mapping):
                frame = {**frame, MASK: mask}
        if columns := self._agent.card.columns:
            frame = columns.observation(frame, spaces.observation)
        space, batch = spaces.observation, mapped(lambda x: np.array([x]), frame)
        if self.game and (np.shape(frame) != space.shape or batch.dtype != np.uint8):
            raise UserError(
                f"act() takes one 84x84 uint8 frame, not {np.asarray(frame).dtype} of shape "
                f"{np.shape(frame)}. dt_cnt.make_env gives such frames."
            )
        seen = space.checked(batch, "The observations that act() got")
        if executed is not None:
            self._histories.override(executed)
        return self._histories.act(seen, np.array([as_reward(reward, "The")]))[0]


def load_policy(
    run: str | Path,
    *,
    protocol: str | None = None,
    device: str = "cpu",
    model: nn.Module | Factory | None = None,
    encoder: Factory | None = None,
    policy: Factory | None = None,
    update: int | None = None,
    temperature: float | None = None,
    sample_steps: int | None = None,
    execute: int | None = None,
    folded: bool = False,
) -> Policy:
    """Load the agent of a run folder or model file.

    `model` is a module that receives the weights, or the factory that the run was trained with.
    `policy` is the class of an own algorithm.
    With `folded` the hint's noise is fixed at zero, as in an exported policy.
    """
    agent = load_agent(run, choose_device(str(device)), model, encoder, update, policy)
    asked = changes(protocol or agent.card.eval.protocol)
    chosen = {"temperature": temperature, "sample_steps": sample_steps, "execute": execute}
    return Policy(agent, eval_config_for(agent.card, asked, folded, **chosen))
