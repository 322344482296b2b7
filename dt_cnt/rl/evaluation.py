"""Playing a saved run or a loaded policy, as `dt-cnt eval-rollout` does."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dt_cnt.engine.devices import choose_device
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.rl import rollout
from dt_cnt.rl.agent import Factory, load_agent
from dt_cnt.rl.policy import Policy
from dt_cnt.rl.rules import rules_for
from dt_cnt.rl.settings import MAX_GAMES


def evaluate(
    run: str | Path | Policy,
    *,
    seeds: int = 10,
    first_seed: int = 0,
    target_return: float | Sequence[float] = (),
    protocol: str | None = None,
    sticky: float | None = None,
    max_steps: int | None = None,
    temperature: float | None = None,
    sample_steps: int | None = None,
    env: str | None = None,
    num_envs: int | None = None,
    video: str | Path | None = None,
    update: int | None = None,
    model: nn.Module | Factory | None = None,
    encoder: Factory | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Return what `eval-rollout --json` prints. The keywords are its flags.

    A run keeps the scores in its `evals`. A policy's are not kept: its weights may have changed.
    """
    targets = np.atleast_1d(np.asarray(target_return, float)).tolist()
    if not (1 <= seeds <= MAX_GAMES and first_seed >= 0 and all(map(math.isfinite, targets))):
        raise UserError(f"Play takes 1 to {MAX_GAMES:,} seeds from 0 up, and finite targets.")
    if video:
        from dt_cnt.rl import video as films

        films.check_path(video := Path(video), len(targets))
    style: dict[str, Any] = {"temperature": temperature, "sample_steps": sample_steps}
    if isinstance(run, Policy):
        if update is not None or model or encoder:
            raise UserError("A policy has its model already: pass update and model to load_policy.")
        agent, own = run._agent, run._rules
        style = {k: getattr(own.style, k) if v is None else v for k, v in style.items()}
        style["folded"], protocol = own.style.folded, protocol or own.name
    else:
        agent = load_agent(run, choose_device(str(device)), model, encoder, update)
    rules = rules_for(agent.card, protocol, sticky, max_steps, env=env, **style)
    if video and agent.card.task == "gym":
        films.check_rendering(agent.card, rules)
    if not isinstance(run, Policy):
        say(f"Playing {run}.")
    games = range(first_seed, first_seed + seeds)
    report, firsts = rollout.play(agent, rules, games, targets, num_envs)
    if not isinstance(run, Policy):
        rollout.keep_report(Path(run).expanduser(), report)
    if video:
        films.write_video(Path(video), agent.card, rules, firsts)
        say(f"Wrote {video}.")
    return report
