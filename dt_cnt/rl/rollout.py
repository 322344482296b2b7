"""Playing whole games, and the report of their scores."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.spaces import mapped
from dt_cnt.envs.atari.published import human_normalised
from dt_cnt.progress import Progress, say
from dt_cnt.rl import workers
from dt_cnt.rl.agent import Agent, Card
from dt_cnt.rl.policy import Histories, play_generator
from dt_cnt.rl.rules import Rules
from dt_cnt.runs import Run

DEFAULT_BATCH = 50
SHOWN = 30  # scores in a printed line; the report has all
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
    moves: list[tuple[Any, float]] = field(default_factory=list)


def _stacked(*observations: Any) -> np.ndarray:
    return np.stack(observations)


def _play_share(agent: Agent, rules: Rules, games: Sequence[Game]) -> Iterator[list[Game]]:
    """Play the games in one batch. After each round, yield those that have ended in it."""
    ended = []
    live = [(game, rules.make_env(agent.card)) for game in games]
    seen = [env.reset(seed=game.seed)[0] for game, env in live]
    rewards = np.zeros(len(live))
    targets, generators = [g.target for g in games], [play_generator(g.seed) for g in games]
    histories = Histories(agent, rules, targets, generators)
    while live:
        going = []
        for i, action in enumerate(histories.act(mapped(_stacked, *seen), rewards)):
            game, env = live[i]
            seen[i], rewards[i], over, cut, _ = env.step(action)
            reward, game.cut = float(rewards[i]), bool(cut and not over)
            game.score += reward
            game.clipped_score += max(-1, min(reward, 1))
            game.steps += 1
            if game.filmed:
                game.moves.append((action, float(histories.state["remaining"][i])))
            if over or cut:
                ended.append(game)
                env.close()
            else:
                going.append(i)
        if len(going) < len(live):
            live, seen, rewards = [live[i] for i in going], [seen[i] for i in going], rewards[going]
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


def _summarise(card: Card, games: list[Game]) -> dict[str, Any]:
    scores = [game.score for game in games]
    mean, more = statistics.fmean(scores), {}
    if card.references:
        more["normalised"] = (
            100 * (mean - card.references[0]) / (card.references[1] - card.references[0])
        )
    return {
        "target_return": games[0].target,
        "returns": scores,
        "mean": mean,
        "std": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "human_normalised": human_normalised(card.game, mean),
        **more,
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
        **({"game": card.game} if card.game else {"env": rules.env and rules.env.id}),
        "policy": card.model.policy,
        "method": card.cnt.method,
        "source": card.source,
        "update": card.update,
        "protocol": rules.name,
        "emulator": rules.emulator.model_dump(include=None if card.game else {"max_steps"}),
        "temperature": rules.style.temperature,
        "sample_steps": rules.style.sample_steps,
        "target_unit": "clipped" if rules.style.clip_rewards else "raw",
        "seeds": list(seeds),
        "targets": [_summarise(card, group) for group in by_target],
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
    seeds, steps = report["seeds"], report["sample_steps"]
    how = [f"protocol {report['protocol']}"] if "game" in report else []
    how += [f"{steps} sampling steps"] if steps > 1 else []
    key, scale = ("human_normalised", "human %") if "game" in report else ("normalised", "expert %")
    what = report["method"] if report["policy"] != "cql" else "CQL"
    lines = [
        f"{report.get('game') or report['env']}, {what}, trained on {report['source']} data for "
        f"{report['update']:,} updates; {', '.join([*how, f'seeds {seeds[0]}-{seeds[-1]}'])}",
        f"{'target':>9} {'mean':>9} {'std':>9} {scale:>8} {'cut':>4}  raw scores",
    ]
    for row in report["targets"]:
        share = "-" if row.get(key) is None else f"{row[key]:.1f}"
        small = max(map(abs, row["returns"])) < 10 and "game" not in report
        mean, std = (format(row[name], ">9.2f" if small else ">9.1f") for name in ("mean", "std"))
        scores = [format(score, ".2g" if small else ".0f") for score in row["returns"]]
        figures = f"{row['target_return']:>9g} {mean} {std} {share:>8} {sum(row['cut']):>4}"
        lines.append(f"{figures}  {' '.join(scores[:SHOWN])}{' ...' if scores[SHOWN:] else ''}")
    if report["target_unit"] == "clipped":
        lines.append("Targets count clipped rewards, as the data does.")
    return "\n".join(lines)
