"""The rules of play: the environment, its protocol, and how actions are chosen."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dt_cnt.algos.actor import Style
from dt_cnt.config import build
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.provenance import Environment
from dt_cnt.envs.atari import published
from dt_cnt.errors import UserError
from dt_cnt.rl.agent import Card, read_model
from dt_cnt.rl.settings import EvalSettings, check_play


@dataclass(frozen=True)
class Rules:
    name: str  # of the protocol
    emulator: Emulation  # outside Atari, only its step limit counts
    default_target: float
    style: Style
    env: Environment | None = None
    may_import: bool = False  # the user has named the environment, and not a file

    def make_env(self, card: Card, render: bool = False) -> Any:
        if card.game:
            from dt_cnt.envs.atari.emulator import AtariEnv

            return AtariEnv(card.game, self.emulator)
        from dt_cnt.envs.gym.make import make, require_spaces

        if self.env is None:
            raise UserError("This run names no environment. Pass --env.")
        limited = self.env.model_copy(update={"max_steps": self.emulator.max_steps})
        env = make(limited, self.may_import, render)
        require_spaces(env, card.spaces, "the model")
        return env


def rules_for(
    card: Card,
    name: str | None = None,
    sticky: float | None = None,
    max_steps: int | None = None,
    *,
    env: str | None = None,
    temperature: float | None = None,
    sample_steps: int | None = None,
    folded: bool = False,
) -> Rules:
    """Return the rules of a protocol, by default the run's own."""
    name = name or card.eval.protocol
    if name not in ("data", "published"):
        raise UserError(f"The protocol is 'data' or 'published', not {name!r}.")
    if env if card.game else name == "published" or sticky is not None:
        raise UserError("--protocol published and --sticky are for Atari, and --env for the rest.")
    emulator, target, clip = card.protocol.model_dump(), card.default_target, card.rewards_clipped
    if name == "published":
        emulator |= {"sticky": 0.0, "noop_max": 29}
        if card.source == "dqn-replay" and card.game in published.TARGETS:
            target, clip = published.TARGETS[card.game], False
    where = card.env
    if env:
        from dt_cnt.envs.gym.make import described

        where = described(env, card.env, card.spaces.declared)
    if where and where.max_steps:
        emulator["max_steps"] = where.max_steps
    changes = {"sticky": sticky, "max_steps": max_steps}
    emulator |= {key: value for key, value in changes.items() if value is not None}
    asked = {"temperature": temperature, "sample_steps": sample_steps}
    s = build(
        EvalSettings, card.eval.model_dump() | {k: v for k, v in asked.items() if v is not None}
    )
    check_play(s, card.model, card.cnt, card.spaces.action.kind == "vector")
    lowest = card.lowest_target if s.clamp_target else None
    style = Style(s.temperature, s.epsilon, s.sample_steps, clip, lowest, folded)
    return Rules(name, build(Emulation, emulator), target, style, where, bool(env))


def make_env(
    run: str | Path,
    *,
    protocol: str | None = None,
    sticky: float | None = None,
    max_steps: int | None = None,
    env: str | None = None,
) -> Any:
    """Return a run's Gymnasium environment. On Atari: 84x84 uint8 frames and raw rewards."""
    _, card = read_model(run)
    return rules_for(card, protocol, sticky, max_steps, env=env).make_env(card)
