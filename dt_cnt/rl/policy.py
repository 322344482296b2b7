"""Choosing actions with a trained agent, in one game or in many side by side."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dt_cnt.algos.actor import State
from dt_cnt.cnt.noise import draw
from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK
from dt_cnt.engine.devices import choose_device
from dt_cnt.engine.seeds import generator
from dt_cnt.errors import UserError
from dt_cnt.rl.agent import Agent, load_agent
from dt_cnt.rl.rules import Rules, rules_for


class Histories:
    """The last K steps of games that started together.

    Each game draws its noise and its actions from a generator of its own, so it plays the same
    however many run beside it.
    """

    def __init__(
        self,
        agent: Agent,
        rules: Rules,
        targets: Sequence[float],
        generators: Sequence[torch.Generator],
    ) -> None:
        self.agent, self.rules, self.generators = agent, rules, list(generators)
        self.remaining = np.array(targets, np.float64)
        self.steps = 0
        self.stacks = torch.zeros(len(targets), FRAME_STACK, *FRAME_SHAPE, dtype=torch.uint8)
        self.actor, self.state = agent.card.algorithm.actor(agent.model), State()
        self.actions = [0] * len(targets)  # the last that were taken

    def keep(self, games: list[int]) -> None:
        """Forget all games but these."""
        self.generators = [self.generators[game] for game in games]
        self.actions = [self.actions[game] for game in games]
        self.remaining, self.stacks = self.remaining[games], self.stacks[games]
        self.state = {name: past[games] for name, past in self.state.items()}

    @torch.no_grad()
    def observe(self, frames: np.ndarray, rewards: np.ndarray) -> Tensor:
        """Take each game's new frame and last raw reward, and return logits (games, actions)."""
        card = self.agent.card
        self.remaining -= rewards.clip(-1, 1) if self.rules.clip_rewards else rewards
        if card.eval.clamp_target:
            self.remaining = self.remaining.clip(min=card.lowest_target)
        self.stacks = torch.cat([self.stacks[:, 1:], torch.tensor(frames).unsqueeze(1)], dim=1)
        size = self.actor.spec.num_actions if card.cnt.conditional else 0
        noise = torch.stack([draw((size,), card.cnt.noise, stream) for stream in self.generators])
        inputs = (
            self.stacks,
            torch.tensor(self.remaining).float(),
            torch.tensor(self.actions),
            noise,
        )
        self.steps += 1
        return self.actor(self.state, *(x.to(self.agent.device) for x in inputs), self.steps - 1)

    def sample(self, logits: Tensor) -> list[int]:
        cumulative = (
            (logits.cpu().double() / self.agent.card.eval.temperature).softmax(-1).cumsum(-1)
        )
        chance = torch.stack([torch.rand(1, generator=stream) for stream in self.generators])
        return (cumulative[:, :-1] <= chance).sum(-1).tolist()

    def act(self, frames: np.ndarray, rewards: np.ndarray) -> list[int]:
        self.actions = self.sample(self.observe(frames, rewards))
        return self.actions


def play_generator(seed: int) -> torch.Generator:
    return generator(int(seed), "play")


class Policy:
    """An agent for your own loop: `reset` before each game, then `act` once a step."""

    def __init__(self, agent: Agent, rules: Rules) -> None:
        self._agent, self._rules = agent, rules
        self._generator = play_generator(0)
        self._histories: Histories | None = None
        self.game, self.model = agent.card.game, agent.model
        self.default_target = rules.default_target

    def reset(self, target_return: float | None = None, *, seed: int | None = None) -> None:
        """Start a game. As in Gymnasium, the random stream goes on unless a seed is given."""
        target = self.default_target if target_return is None else target_return
        if not math.isfinite(target):
            raise UserError(f"The target return must be a finite number, not {target}.")
        if seed is not None:
            self._generator = play_generator(seed)
        self._histories = Histories(self._agent, self._rules, [target], [self._generator])

    def act(self, frame: np.ndarray, reward: float = 0.0) -> int:
        """Return an action for one 84x84 uint8 frame, given the raw reward of the last action."""
        if self._histories is None:
            raise UserError("Call reset(target_return) before act().")
        frame = np.asarray(frame)
        if frame.shape != FRAME_SHAPE or frame.dtype != np.uint8:
            raise UserError(
                f"act() takes one 84x84 uint8 frame, not {frame.dtype} of shape {frame.shape}. "
                "dt_cnt.make_env gives such frames."
            )
        if not math.isfinite(reward):
            raise UserError(f"The reward must be a finite number, not {reward}.")
        return self._histories.act(np.array([frame]), np.array([float(reward)]))[0]


def load_policy(
    run: str | Path,
    *,
    protocol: str | None = None,
    device: str = "cpu",
    model: nn.Module | None = None,
) -> Policy:
    """Load the agent of a run folder or model file. `model` receives the weights, if given."""
    agent = load_agent(run, choose_device(str(device)), model)
    return Policy(agent, rules_for(agent.card, protocol))
