"""`evaluate`, which is `dt-cnt eval-rollout` in Python, and evaluation during training."""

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
from dt_cnt.evaluation import recording, rollout
from dt_cnt.evaluation.eval_config import EvalConfig, env_overrides, eval_config_for
from dt_cnt.evaluation.policy import Policy
from dt_cnt.progress import say
from dt_cnt.runs import Run, model_file
from dt_cnt.runtime.devices import choose_device
from dt_cnt.settings.rl import MAX_GAMES, EvalSettings


def _config_for_controller(controller: object, overrides: EnvOverrides) -> EvalConfig:
    from dt_cnt.envs.gym.make import described, make, spaces_of

    if not all(callable(getattr(controller, name, None)) for name in ("reset", "act")):
        raise UserError(
            "evaluate takes a run, or an object with reset(target_return, seed=) and "
            f"act(observation, reward), not a {type(controller).__name__}."
        )
    if overrides.env is None:
        raise UserError("To evaluate a controller, name its environment with env=.")
    if overrides.env in NUM_ACTIONS:  # an Atari game, with our preprocessing and not Gymnasium's
        on_atari = replace(overrides, env=None)
        return EvalConfig(AtariEnvSpec(game=overrides.env).changed(on_atari), on_atari)
    with make(env := described(overrides.env, None, overrides.env_args), True) as made:
        return EvalConfig(GymEnvSpec(env=env, spaces=spaces_of(made)).changed(overrides), overrides)


def evaluate(
    run: str | Path | Policy | rollout.Controller,
    *,
    seeds: int = 10,
    first_seed: int | None = None,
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
    inspect: bool = False,
    record: str | Path | None = None,
    update: int | None = None,
    model: nn.Module | Factory | None = None,
    encoder: Factory | None = None,
    policy: Factory | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Roll out a policy, and return what `eval-rollout --json` prints. The keywords are its flags.

    `run` is a run folder or model file, a loaded policy, or, given `env`, any object that has
    `reset(target_return, seed=)` and `act(observation, reward)`. Only a run saves its scores.
    """
    targets = np.atleast_1d(np.asarray(target_return, float)).tolist()
    store = Path(record).expanduser() if record else None
    if store:
        recording.check_path(store)
    if first_seed is None:
        first_seed = recording.FIRST_SEED if record else 0
    if not (1 <= seeds <= MAX_GAMES and first_seed >= 0 and all(map(math.isfinite, targets))):
        raise UserError(f"Use 1 to {MAX_GAMES:,} seeds, none negative, and finite target returns.")
    if inspect and not (video and isinstance(run, str | Path | Policy)):
        raise UserError(
            "--inspect draws a trained agent's decisions on a video. Pass --video FILE."
        )
    if video:
        from dt_cnt.evaluation import video as videos

        videos.check_path(video := Path(video), len(targets))
    given = {"temperature": temperature, "sample_steps": sample_steps, "execute": execute}
    env_flags = sticky, max_steps, env, env_args
    player: rollout.Player
    if isinstance(run, str | Path):
        player = load_agent(run, choose_device(str(device)), model, encoder, update, policy)
        overrides = env_overrides(protocol or player.card.eval.protocol, *env_flags)
        config = eval_config_for(player.card, overrides, folded=False, **given)
        say(f"Evaluating {run}.")
    elif update is not None or model or encoder or policy:
        raise UserError("This policy is already loaded. Pass update and model to load_policy.")
    elif isinstance(run, Policy):
        player, loaded = run._agent, run._config
        given = {k: getattr(loaded.options, k) if v is None else v for k, v in given.items()}
        overrides = env_overrides(protocol or loaded.overrides.protocol, *env_flags)
        config = eval_config_for(player.card, overrides, loaded.options.folded, **given)
    elif any(value is not None for value in given.values()):
        raise UserError("A controller takes no temperature, sample_steps or execute.")
    else:
        player, config = (
            run,
            _config_for_controller(run, env_overrides(protocol or "data", *env_flags)),
        )
    if score is not None:
        config = replace(config, score=build(EvalSettings, {"score": score}).score)
    if video:
        videos.check_rendering(config)
    episode_seeds = range(first_seed, first_seed + seeds)
    report, recorded = rollout.roll_out(player, config, episode_seeds, targets, num_envs, store)
    if isinstance(run, str | Path):
        rollout.save_report(model_file(run), report)
    if video:
        inspected = player if inspect and isinstance(player, Agent) else None
        videos.write_video(Path(video), config, recorded, inspected)
        say(f"Wrote {video}.")
    return report


def during_training(agent: Agent, run: Run, env: str | None) -> dict[str, Any]:
    """Evaluate with the run's `eval` settings. Print the report, save it and log it."""
    s, update = agent.card.eval, agent.card.update
    config = eval_config_for(agent.card, env_overrides(s.protocol, max_steps=s.max_steps, env=env))
    seeds = range(s.first_seed, s.first_seed + s.episodes)
    report, recorded = rollout.roll_out(agent, config, seeds, s.targets)
    run.write(run.evals / f"train-{update:09d}.json", report)
    say(rollout.format_report(report))

    def save_video(path: Path) -> None:
        from dt_cnt.evaluation.video import write_video

        write_video(path, config, recorded)

    episodes = [
        (row["target_return"], *episode)
        for row in report["targets"]
        for episode in zip(seeds, row["returns"], row["steps"], row["cut"], strict=True)
    ]
    tracker.table(update, ("target", "seed", "score", "steps", "cut"), episodes)
    tracker.video(update, save_video)
    return report
