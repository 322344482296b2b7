"""Playing whole games in the emulator, and the report of their scores."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.envs.atari.emulator import AtariEnv
from dt_cnt.envs.atari.published import human_normalised
from dt_cnt.progress import Progress, say
from dt_cnt.rl import workers
from dt_cnt.rl.agent import Agent, read_model
from dt_cnt.rl.policy import Histories, play_generator
from dt_cnt.rl.rules import Rules, rules_for
from dt_cnt.runs import Run

DEFAULT_BATCH = 50
ROUND_STEPS = 30  # between reports of progress


@dataclass
class Game:
    target: float
    seed: int
    score: float = 0.0  # raw
    clipped_score: float = 0.0
    steps: int = 0
    cut: bool = False
    # If it is to be filmed: each action, and the remaining target that it was chosen for.
    filmed: bool = False
    moves: list[tuple[int, float]] = field(default_factory=list)


def make_env(
    run: str | Path,
    *,
    protocol: str | None = None,
    sticky: float | None = None,
    max_steps: int | None = None,
) -> AtariEnv:
    """Return a Gymnasium environment for a run's game: 84x84 uint8 frames and raw rewards."""
    _, card = read_model(run)
    return AtariEnv(card.game, rules_for(card, protocol, sticky, max_steps).emulator)


def _play_share(agent: Agent, rules: Rules, games: Sequence[Game]) -> Iterator[list[Game]]:
    """Play the games in one batch. After each round, yield those that have ended in it."""
    ended = []
    live = [(game, AtariEnv(agent.card.game, rules.emulator)) for game in games]
    frames = np.stack([env.reset(seed=game.seed)[0] for game, env in live])
    rewards = np.zeros(len(live))
    targets, generators = [g.target for g in games], [play_generator(g.seed) for g in games]
    histories = Histories(agent, rules, targets, generators)
    while live:
        going = []
        for i, action in enumerate(histories.act(frames, rewards)):
            game, env = live[i]
            frames[i], reward, over, game.cut, _ = env.step(action)
            rewards[i] = reward
            game.score += reward
            game.clipped_score += max(-1, min(reward, 1))
            game.steps += 1
            if game.filmed:
                game.moves.append((action, float(histories.remaining[i])))
            if over or game.cut:
                ended.append(game)
            else:
                going.append(i)
        if len(going) < len(live):
            live, frames, rewards = [live[i] for i in going], frames[going], rewards[going]
            histories.keep(going)
        if not live or histories.steps % ROUND_STEPS == 0:
            yield ended
            ended = []


def _play_together(
    agent: Agent, rules: Rules, games: list[Game], progress: Progress
) -> Iterator[Game]:
    jobs = [_play_share(agent, rules, share) for share in workers.shares(agent, games)]
    with closing(workers.in_rounds(jobs)) as rounds:
        for number, by_share in enumerate(rounds, 1):
            progress.note = f"step {number * ROUND_STEPS:,}"
            progress.advance(sum(map(len, by_share)))
            yield from itertools.chain(*by_share)


def _summarise(name: str, games: list[Game]) -> dict[str, Any]:
    scores = [game.score for game in games]
    mean = statistics.fmean(scores)
    return {
        "target_return": games[0].target,
        "returns": scores,
        "mean": mean,
        "std": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "human_normalised": human_normalised(name, mean),
        "clipped_returns": [game.clipped_score for game in games],
        "steps": [game.steps for game in games],
        "cut": [game.cut for game in games],
    }


def play(
    agent: Agent,
    rules: Rules,
    seeds: Sequence[int],
    targets: Sequence[float] = (),
    num_envs: int | None = None,
) -> tuple[dict[str, Any], list[Game]]:
    """Play one game for each target and seed. Return the report, and each target's first game."""
    targets = targets or [rules.default_target]
    games = [Game(target, seed, filmed=seed == seeds[0]) for target in targets for seed in seeds]
    size, played = num_envs or DEFAULT_BATCH, {}
    with Progress("Playing", len(games), "games") as progress:
        for first in range(0, len(games), size):
            for game in _play_together(agent, rules, games[first : first + size], progress):
                played[game.target, game.seed] = game
    by_target = [[played[target, seed] for seed in seeds] for target in targets]
    card = agent.card
    report = {
        "game": card.game,
        "method": card.cnt.method,
        "source": card.source,
        "update": card.update,
        "protocol": rules.name,
        "emulator": rules.emulator.model_dump(),
        "target_unit": "clipped" if rules.clip_rewards else "raw",
        "seeds": list(seeds),
        "targets": [_summarise(card.game, group) for group in by_target],
    }
    return report, [group[0] for group in by_target]


def keep_report(where: Path, report: dict[str, Any]) -> None:
    """Add the report to the run's evaluations. A model file outside a run has no such place."""
    run = Run(where if where.is_dir() else where.parent)
    if where.is_dir() or run.config.exists():
        try:
            run.write(run.evals / f"rollout-{report['update']:09d}-{time.time_ns()}.json", report)
        except OSError as error:
            say(f"The scores are not saved in {run.evals}: {error.strerror}.")


def format_report(report: dict[str, Any]) -> str:
    seeds = report["seeds"]
    lines = [
        f"{report['game']}, {report['method']}, trained on {report['source']} data for "
        f"{report['update']:,} updates; protocol {report['protocol']}, "
        f"seeds {seeds[0]}-{seeds[-1]}",
        f"{'target':>9} {'mean':>9} {'std':>9} {'human %':>8} {'cut':>4}  raw scores",
    ]
    for row in report["targets"]:
        human = "-" if row["human_normalised"] is None else f"{row['human_normalised']:.1f}"
        lines.append(
            f"{row['target_return']:>9g} {row['mean']:>9.1f} {row['std']:>9.1f} {human:>8} "
            f"{sum(row['cut']):>4}  {' '.join(f'{score:.0f}' for score in row['returns'])}"
        )
    if report["target_unit"] == "clipped":
        lines.append("Targets count clipped rewards, as the data does.")
    return "\n".join(lines)
