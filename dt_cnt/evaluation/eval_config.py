"""The rules of play: the environment, its protocol, and how actions are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dt_cnt.agent import Card, read_model
from dt_cnt.algos.actor import PlayOptions
from dt_cnt.config import build
from dt_cnt.envs.spec import EnvOverrides, EnvSpec
from dt_cnt.errors import UserError
from dt_cnt.settings.rl import EvalSettings, resolve_eval


@dataclass(frozen=True)
class EvalConfig:
    environment: EnvSpec  # as it is played
    asked: EnvOverrides
    default_target: float | None = None
    options: PlayOptions = PlayOptions()  # noqa: RUF009
    score: str = "sum"

    def make_env(self, render: bool = False) -> Any:
        return self.environment.make(self.asked, render)


def changes(
    protocol: str,
    sticky: float | None = None,
    max_steps: int | None = None,
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
) -> EnvOverrides:
    if protocol not in ("data", "published"):
        raise UserError(f"The protocol is 'data' or 'published', not {protocol!r}.")
    max_steps = build(EvalSettings, {"max_steps": max_steps}).max_steps
    return EnvOverrides(protocol, sticky, max_steps, env, env_args or {})


def eval_config_for(
    card: Card, asked: EnvOverrides, folded: bool = False, **chosen: Any
) -> EvalConfig:
    """`chosen` are settings of `eval` that replace the run's own, where they are not None."""
    played, target = card.environment.changed(asked), card.default_target
    clip = played.rewards_clipped
    if target and card.target_steps and played.episode_steps:
        target *= played.episode_steps / card.target_steps
    as_published = asked.protocol == "published" and card.source == "dqn-replay"
    if as_published and (theirs := played.published_target()):
        target, clip = theirs, False
    given = {key: value for key, value in chosen.items() if value is not None}
    s = build(EvalSettings, card.eval.model_dump() | given)
    s = resolve_eval(s, card.model, card.cnt, card.spaces.action.kind == "vector")
    lowest = card.lowest_target if s.clamp_target else None
    counts = s.sample_steps or 1, s.execute or 1
    span = None
    if card.model.algorithm.reads_target and target is not None and target > card.lowest_target:
        span = card.lowest_target, target
    options = PlayOptions(s.temperature, s.epsilon, *counts, clip, lowest, folded, s.sharpen, span)
    if card.start_shift and target is not None:
        options = replace(options, shifted_target=target, start_shift=card.start_shift)
    return EvalConfig(played, asked, target, options, s.score)


def make_env(
    run: str | Path,
    *,
    protocol: str | None = None,
    sticky: float | None = None,
    max_steps: int | None = None,
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
) -> Any:
    """Return a run's Gymnasium environment. On Atari: 84x84 uint8 frames and raw rewards."""
    _, card = read_model(run)
    asked = changes(protocol or card.eval.protocol, sticky, max_steps, env, env_args)
    return eval_config_for(card, asked).make_env()
