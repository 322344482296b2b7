"""Playing a saved run, a loaded policy or any controller, as `dt-cnt eval-rollout` does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dt_cnt.agent import Agent, Factory, load_agent
from dt_cnt.config import build
from dt_cnt.data.atari.games import NUM_ACTIONS
from dt_cnt.engine.tracking import tracker
from dt_cnt.envs.spec import AtariEnvSpec, EnvOverrides, GymEnvSpec
from dt_cnt.errors import UserError
from dt_cnt.evaluation import rollout
from dt_cnt.evaluation.eval_config import EvalConfig, changes, eval_config_for
from dt_cnt.evaluation.policy import Policy
from dt_cnt.progress import say
from dt_cnt.runs import Run, model_file
from dt_cnt.runtime.devices import choose_device
from dt_cnt.settings.rl import MAX_GAMES, EvalSettings


def _rules_for_controller(controller: object, asked: EnvOverrides) -> EvalConfig:
    from dt_cnt.envs.gym.make import described, make, spaces_of

    if not all(callable(getattr(controller, name, None)) for name in ("reset", "act")):
        raise UserError(
            "evaluate takes a run, or an object with reset(target_return, seed=) and "
            f"act(observation, reward), not a {type(controller).__name__}."
        )
    if asked.env is None:
        raise UserError("A controller names no environment. Pass env=.")
    if asked.env in NUM_ACTIONS:  # a game, played as agents play it; not Gymnasium's ALE/Game-v5
        on_atari = replace(asked, env=None)
        return EvalConfig(AtariEnvSpec(game=asked.env).changed(on_atari), on_atari)
    with make(env := described(asked.env, None, asked.env_args), True) as made:
        return EvalConfig(GymEnvSpec(env=env, spaces=spaces_of(made)).changed(asked), asked)


def evaluate(
    run: str | Path | Policy | rollout.Controller,
    *,
    seeds: int = 10,
    first_seed: int = 0,
    target_return: float | Sequence[float] = (),
    protocol: str | None = None,
    sticky: float | None = None,
    max_steps: int | None = None,
    temperature: float | None = None,
    sample_steps: int | None = None,
    execute: int | None = None,
    score: str | None = None,
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
    video: str | Path | None = None,
    update: int | None = None,
    model: nn.Module | Factory | None = None,
    encoder: Factory | None = None,
    policy: Factory | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Return what `eval-rollout --json` prints. The keywords are its flags.

    A run keeps the scores in its `evals`. A policy's are not kept: its weights may have changed.
    Any other object with `reset(target_return, seed=)` and `act(observation, reward)` needs `env`.
    """
    targets = np.atleast_1d(np.asarray(target_return, float)).tolist()
    if not (1 <= seeds <= MAX_GAMES and first_seed >= 0 and all(map(math.isfinite, targets))):
        raise UserError(f"Play takes 1 to {MAX_GAMES:,} seeds from 0 up, and finite targets.")
    if video:
        from dt_cnt.evaluation import video as films

        films.check_path(video := Path(video), len(targets))
    chosen: dict[str, Any] = {"temperature": temperature, "sample_steps": sample_steps}
    chosen["execute"] = execute
    where = sticky, max_steps, env, env_args
    player: rollout.Player
    if isinstance(run, str | Path):
        player = load_agent(run, choose_device(str(device)), model, encoder, update, policy)
        asked = changes(protocol or player.card.eval.protocol, *where)
        rules = eval_config_for(player.card, asked, **chosen)
        say(f"Playing {run}.")
    elif update is not None or model or encoder or policy:
        raise UserError("A policy has its model already: pass update and model to load_policy.")
    elif isinstance(run, Policy):
        player, own = run._agent, run._rules
        chosen = {k: getattr(own.options, k) if v is None else v for k, v in chosen.items()}
        asked = changes(protocol or own.asked.protocol, *where)
        rules = eval_config_for(player.card, asked, own.options.folded, **chosen)
    elif any(value is not None for value in chosen.values()):
        raise UserError(
            "A controller chooses its own actions, so it takes no temperature or steps."
        )
    else:
        player, rules = run, _rules_for_controller(run, changes(protocol or "data", *where))
    if score is not None:
        rules = replace(rules, score=build(EvalSettings, {"score": score}).score)
    if video:
        films.check_rendering(rules)
    games = range(first_seed, first_seed + seeds)
    report, firsts = rollout.play(player, rules, games, targets, num_envs)
    if isinstance(run, str | Path):
        rollout.keep_report(model_file(run), report)
    if video:
        films.write_video(Path(video), rules, firsts)
        say(f"Wrote {video}.")
    return report


def during_training(agent: Agent, run: Run, env: str | None) -> dict[str, Any]:
    """Play as the run's settings say. Print the report, keep it, and hand it to the tracker."""
    s, update = agent.card.eval, agent.card.update
    rules = eval_config_for(agent.card, changes(s.protocol, max_steps=s.max_steps, env=env))
    seeds = range(s.first_seed, s.first_seed + s.episodes)
    report, firsts = rollout.play(agent, rules, seeds, s.targets)
    run.write(run.evals / f"train-{update:09d}.json", report)
    say(rollout.format_report(report))

    def film(path: Path) -> None:
        from dt_cnt.evaluation.video import write_video

        write_video(path, rules, firsts)

    games = [
        (row["target_return"], *game)
        for row in report["targets"]
        for game in zip(seeds, row["returns"], row["steps"], row["cut"], strict=True)
    ]
    tracker.table(update, ("target", "seed", "score", "steps", "cut"), games)
    tracker.video(update, film)
    return report
