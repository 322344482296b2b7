"""Choosing actions with a trained agent, in one game or in many side by side."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dt_cnt.atari.agent import Agent, load_agent
from dt_cnt.atari.model import DecisionTransformer
from dt_cnt.atari.rules import Rules, rules_for
from dt_cnt.cnt.noise import Hint, draw
from dt_cnt.data.protocol import FRAME_SHAPE, FRAME_STACK
from dt_cnt.engine.devices import choose_device
from dt_cnt.engine.seeds import generator
from dt_cnt.errors import UserError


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
        self.window: dict[str, Tensor] = {}  # each (games, up to K, ...)

    def keep(self, games: list[int]) -> None:
        """Forget all games but these."""
        self.generators = [self.generators[game] for game in games]
        self.remaining, self.stacks = self.remaining[games], self.stacks[games]
        self.window = {name: past[games] for name, past in self.window.items()}

    def _push(self, name: str, newest: Tensor) -> Tensor:
        steps = newest.to(self.agent.device).unsqueeze(1)
        if name in self.window:
            steps = torch.cat([self.window[name], steps], dim=1)
        self.window[name] = steps[:, -self.agent.card.model.context :]
        return self.window[name]

    @torch.no_grad()
    def observe(self, frames: np.ndarray, rewards: np.ndarray) -> Tensor:
        """Take each game's new frame and last raw reward, and return logits (games, actions)."""
        agent, card = self.agent, self.agent.card
        self.remaining -= rewards.clip(-1, 1) if self.rules.clip_rewards else rewards
        if card.eval.clamp_target:
            self.remaining = self.remaining.clip(min=card.lowest_target)
        self.stacks = torch.cat([self.stacks[:, 1:], torch.tensor(frames).unsqueeze(1)], dim=1)
        self.steps += 1

        returns = self._push("returns", torch.from_numpy(self.remaining).float())
        # The newest action is a placeholder, which no logit of this step can see.
        actions = self._push("actions", torch.zeros(len(frames), dtype=torch.int64))
        first_step = torch.full((len(frames),), self.steps - actions.shape[1], device=agent.device)
        hint = None
        if card.cnt.method != "baseline":
            z = [draw((card.num_actions,), card.cnt.noise, stream) for stream in self.generators]
            hint = Hint(torch.ones_like(returns), self._push("noise", torch.stack(z)))
        if card.custom_model or not isinstance(agent.model, DecisionTransformer):
            states = self._push("states", self.stacks)
            return agent.logits(returns, states, actions, first_step, hint)[:, -1]
        features = self._push("features", agent.model.encoder(self.stacks.to(agent.device)))
        return agent.model.decide(returns, features, actions, first_step, hint, True)[:, -1]

    def sample(self, logits: Tensor) -> list[int]:
        cumulative = (
            (logits.cpu().double() / self.agent.card.eval.temperature).softmax(-1).cumsum(-1)
        )
        chance = torch.stack([torch.rand(1, generator=stream) for stream in self.generators])
        return (cumulative[:, :-1] <= chance).sum(-1).tolist()

    def record(self, actions: list[int]) -> None:
        """Note the actions that were taken."""
        self.window["actions"][:, -1] = torch.tensor(actions)

    def act(self, frames: np.ndarray, rewards: np.ndarray) -> list[int]:
        actions = self.sample(self.observe(frames, rewards))
        self.record(actions)
        return actions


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
