"""How an agent is evaluated: the environment, the default target return and action selection."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dt_cnt.agent import Card, read_model
from dt_cnt.algos.actor import ActorOptions
from dt_cnt.config import build
from dt_cnt.envs.spec import EnvOverrides, EnvSpec
from dt_cnt.errors import UserError
from dt_cnt.settings.rl import EvalSettings, resolve_eval


@dataclass(frozen=True)
class EvalConfig:
    environment: EnvSpec  # with the overrides applied
    overrides: EnvOverrides
    default_target: float | None = None
    options: ActorOptions = ActorOptions()  # noqa: RUF009
    score: str = "sum"  # an episode's score is the "sum" or the "max" of its rewards

    def make_env(self, render: bool = False) -> Any:
        return self.environment.make(self.overrides, render)


def env_overrides(
    protocol: str,
    sticky: float | None = None,
    max_steps: int | None = None,
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
) -> EnvOverrides:
    """Check and collect the user's changes to a run's environment."""
    if protocol not in ("data", "published"):
        raise UserError(f"The protocol is 'data' or 'published', not {protocol!r}.")
    max_steps = build(EvalSettings, {"max_steps": max_steps}).max_steps
    return EnvOverrides(protocol, sticky, max_steps, env, env_args or {})


def eval_config_for(
    card: Card, overrides: EnvOverrides, folded: bool = False, **eval_settings: Any
) -> EvalConfig:
    """Combine a model card with the user's changes. `eval_settings` that are None are ignored."""
    environment, target = card.environment.changed(overrides), card.default_target
    clip = environment.rewards_clipped
    if target and card.target_steps and environment.episode_steps:
        target *= environment.episode_steps / card.target_steps  # a longer episode earns more
    as_published = overrides.protocol == "published" and card.source == "dqn-replay"
    if as_published and (published_target := environment.published_target()):
        target, clip = published_target, False  # the DT paper's targets count raw rewards
    given = {key: value for key, value in eval_settings.items() if value is not None}
    s = build(EvalSettings, card.eval.model_dump() | given)
    s = resolve_eval(s, card.model, card.cnt, card.spaces.action.kind == "vector")
    lowest = card.lowest_target if s.clamp_target else None
    counts = s.sample_steps or 1, s.execute or 1
    span = None  # the range of target returns over which sharpening rises
    if card.model.algorithm.reads_target and target is not None and target > card.lowest_target:
        span = card.lowest_target, target
    options = ActorOptions(s.temperature, s.epsilon, *counts, clip, lowest, folded, s.sharpen, span)
    if card.start_shift and target is not None:
        options = replace(options, shifted_target=target, start_shift=card.start_shift)
    return EvalConfig(environment, overrides, target, options, s.score)


def make_env(
    run: str | Path,
    *,
    protocol: str | None = None,
    sticky: float | None = None,
    max_steps: int | None = None,
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
) -> Any:
    """Return a run's Gymnasium environment. Atari gives 84x84 uint8 frames and raw rewards."""
    _, card = read_model(run)
    overrides = env_overrides(protocol or card.eval.protocol, sticky, max_steps, env, env_args)
    return eval_config_for(card, overrides).make_env()
