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
from dt_cnt.nn.frozen import FrozenTransformer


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
        self._past: dict[str, Tensor] = {}  # each (games, 2K, ...), so that it is seldom moved
        self._newest = -1  # the place there of the present step
        self.frozen = None
        if isinstance(agent.model, DecisionTransformer) and not agent.card.custom_model:
            self.frozen = FrozenTransformer(agent.model.transformer)

    def keep(self, games: list[int]) -> None:
        """Forget all games but these."""
        self.generators = [self.generators[game] for game in games]
        self.remaining, self.stacks = self.remaining[games], self.stacks[games]
        self._past = {name: past[games] for name, past in self._past.items()}

    def _push(self, name: str, newest: Tensor) -> Tensor:
        context = self.agent.card.model.context
        if name not in self._past:
            shape = (len(newest), 2 * context, *newest.shape[1:])
            self._past[name] = newest.new_zeros(shape, device=self.agent.device)
        past = self._past[name]
        if self._newest == context and self.steps > 2 * context:  # it has just run full
            past[:, :context] = past[:, context:]
        past[:, self._newest] = newest
        return self.window(name)

    def window(self, name: str) -> Tensor:
        """Return the last steps (games, up to K, ...) of "returns", "actions" or "noise"."""
        end = self._newest + 1
        return self._past[name][:, max(end - self.agent.card.model.context, 0) : end]

    @torch.no_grad()
    def observe(self, frames: np.ndarray, rewards: np.ndarray) -> Tensor:
        """Take each game's new frame and last raw reward, and return logits (games, actions)."""
        agent, card = self.agent, self.agent.card
        self.remaining -= rewards.clip(-1, 1) if self.rules.clip_rewards else rewards
        if card.eval.clamp_target:
            self.remaining = self.remaining.clip(min=card.lowest_target)
        self.stacks = torch.cat([self.stacks[:, 1:], torch.tensor(frames).unsqueeze(1)], dim=1)
        self.steps += 1
        full = self._newest + 1 == 2 * card.model.context
        self._newest = card.model.context if full else self._newest + 1

        returns = self._push("returns", torch.from_numpy(self.remaining).float())
        # The newest action is a placeholder, which no logit of this step can see.
        actions = self._push("actions", torch.zeros(len(frames), dtype=torch.int64))
        first_step = torch.full((len(frames),), self.steps - actions.shape[1], device=agent.device)
        hint = None
        if card.cnt.conditional:
            z = [draw((card.num_actions,), card.cnt.noise, stream) for stream in self.generators]
            hint = Hint(torch.ones_like(returns), self._push("noise", torch.stack(z)))
        model = agent.model
        if self.frozen is None or not isinstance(model, DecisionTransformer):
            states = self._push("states", self.stacks)
            returns, states, actions = (past.contiguous() for past in (returns, states, actions))
            hint = hint and Hint(hint.t.contiguous(), hint.y.contiguous())
            return agent.logits(returns, states, actions, first_step, hint)[:, -1]
        # A step's features, scales and shifts stay the same while it is in the window.
        features = self._push("features", model.encoder(self.stacks.to(agent.device)))
        affines = None
        if hint is not None and model.hint_embedding is not None:
            e = model.hint_embedding(hint.t[:, -1], hint.y[:, -1])
            affines = self._push("affines", self.frozen.affines(e))
        tokens = model.tokens(returns, features, actions, first_step)
        return model.head(self.frozen(tokens, affines, row=tokens.shape[1] - 2))

    def sample(self, logits: Tensor) -> list[int]:
        cumulative = (
            (logits.cpu().double() / self.agent.card.eval.temperature).softmax(-1).cumsum(-1)
        )
        chance = torch.stack([torch.rand(1, generator=stream) for stream in self.generators])
        return (cumulative[:, :-1] <= chance).sum(-1).tolist()

    def record(self, actions: list[int]) -> None:
        """Note the actions that were taken."""
        self._past["actions"][:, self._newest] = torch.tensor(actions)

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
