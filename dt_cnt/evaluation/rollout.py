"""Playing whole games, and the report of their scores."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dt_cnt.agent import Agent
from dt_cnt.data.spaces import mapped
from dt_cnt.evaluation import workers
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.evaluation.policy import Histories, as_reward, play_generator
from dt_cnt.progress import Progress, say
from dt_cnt.runs import run_of
from dt_cnt.settings.algorithms import IMITATION, facts_of

DEFAULT_BATCH = 50
SHOWN = 30  # scores in a printed line; the report has all
ROUND_STEPS = 30  # between reports of progress


@dataclass
class Game:
    target: float | None
    seed: int
    score: float = 0.0  # raw
    clipped_score: float = 0.0
    best_reward: float = -math.inf
    steps: int = 0
    cut: bool = False  # play gave up before the task had ended
    # If it is to be filmed: each action, and the remaining target that it was chosen for.
    filmed: bool = False
    moves: list[tuple[Any, float]] = field(default_factory=list)


class Controller(Protocol):
    """Anything that plays, one game at a time."""

    def reset(self, target_return: Any, *, seed: Any) -> Any: ...

    def act(self, observation: Any, reward: float, /) -> Any: ...


class _Controlled:
    """A controller's game, in the place of an agent's `Histories`."""

    def __init__(self, controller: Controller, game: Game) -> None:
        self.controller, self.game, self.steps = controller, game, 0
        controller.reset(game.target, seed=game.seed)

    def act(self, seen: list[Any], rewards: np.ndarray) -> list[Any]:
        self.steps += 1
        return [self.controller.act(seen[0], float(rewards[0]))]

    def remaining(self, game: int) -> float:
        return (self.game.target or 0) - self.game.score

    def keep(self, games: list[int]) -> None:
        pass


class _Batched(Histories):
    def act(self, seen: Any, rewards: np.ndarray) -> list[Any]:
        return super().act(mapped(lambda *each: np.stack(each), *seen), rewards)


Player = Agent | Controller


def _start(player: Player, rules: EvalConfig, games: Sequence[Game]) -> _Batched | _Controlled:
    if not isinstance(player, Agent):
        return _Controlled(player, *games)
    targets, generators = [g.target or 0 for g in games], [play_generator(g.seed) for g in games]
    return _Batched(player, rules, targets, generators)


def _play_share(player: Player, rules: EvalConfig, games: Sequence[Game]) -> Iterator[list[Game]]:
    """Play the games in one batch. After each round, yield those that have ended in it."""
    ended, cuts_at = [], rules.environment.cuts_at(rules.asked)
    live = [(game, rules.make_env()) for game in games]
    seen = [env.reset(seed=game.seed)[0] for game, env in live]
    rewards, histories = np.zeros(len(live)), _start(player, rules, games)
    while live:
        going = []
        for i, action in enumerate(histories.act(seen, rewards)):
            game, env = live[i]
            seen[i], earned, over, cut, _ = env.step(action)
            rewards[i] = reward = as_reward(earned, "The environment's")
            game.score += reward
            game.clipped_score += max(-1, min(reward, 1))
            game.best_reward = max(game.best_reward, reward)
            game.steps += 1
            game.cut = game.steps == cuts_at and not over
            if game.filmed:
                game.moves.append((action, histories.remaining(i)))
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
    player: Player, rules: EvalConfig, games: list[Game], progress: Progress
) -> Iterator[Game]:
    shares = workers.shares(player, games) if isinstance(player, Agent) else [games]
    jobs = [_play_share(player, rules, share) for share in shares]
    with closing(workers.in_rounds(jobs)) as rounds:
        for number, by_share in enumerate(rounds, 1):
            progress.note = f"step {number * ROUND_STEPS:,}"
            progress.advance(sum(map(len, by_share)))
            yield from itertools.chain(*by_share)


def _summarise(rules: EvalConfig, games: list[Game]) -> dict[str, Any]:
    scores = [game.best_reward if rules.score == "max" else game.score for game in games]
    mean = statistics.fmean(scores)
    return {
        "target_return": games[0].target,
        "returns": scores,
        "mean": mean,
        "std": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        **(rules.environment.normalised(mean) if rules.score == "sum" else {}),
        "clipped_returns": [game.clipped_score for game in games],
        "steps": [game.steps for game in games],
        "cut": [game.cut for game in games],
    }


def _about(player: Player, rules: EvalConfig) -> dict[str, Any]:
    if not isinstance(player, Agent):
        return {"policy": type(player).__name__}
    return {
        "policy": player.card.model.policy,
        "method": player.card.cnt.method,
        "source": player.card.source,
        "update": player.card.update,
        "temperature": rules.options.temperature,
        "sample_steps": rules.options.sample_steps,
        "execute": rules.options.execute,
    }


def play(
    player: Player,
    rules: EvalConfig,
    seeds: Sequence[int],
    targets: Sequence[float | None] = (),
    num_envs: int | None = None,
) -> tuple[dict[str, Any], list[Game]]:
    """Play one game for each target and seed. Return the report, and each target's first game."""
    targets = targets or [rules.default_target]
    games = [Game(target, seed, filmed=seed == seeds[0]) for target in targets for seed in seeds]
    size, played = (num_envs or DEFAULT_BATCH) if isinstance(player, Agent) else 1, {}
    with Progress("Playing", len(games), "games") as progress:
        for first in range(0, len(games), size):
            for game in _play_together(player, rules, games[first : first + size], progress):
                played[game.target, game.seed] = game
    by_target = [[played[target, seed] for seed in seeds] for target in targets]
    report = {
        **rules.environment.described(rules.asked),
        **_about(player, rules),
        "protocol": rules.asked.protocol,
        "target_unit": "clipped" if rules.options.clip_rewards else "raw",
        "scored_by": rules.score,
        "seeds": list(seeds),
        "targets": [_summarise(rules, group) for group in by_target],
    }
    return report, [group[0] for group in by_target]


def keep_report(model: Path, report: dict[str, Any], kind: str = "rollout") -> None:
    """Add the report to the run's evaluations. A model file outside a run has no such place."""
    if run := run_of(model):
        try:
            run.write(run.evals / f"{kind}-{report['update']:09d}-{time.time_ns()}.json", report)
        except OSError as error:
            say(f"The scores are not saved in {run.evals}: {error.strerror}.")


def format_report(report: dict[str, Any]) -> str:
    seeds, steps = report["seeds"], report["sample_steps"]
    how = [f"protocol {report['protocol']}"] if "game" in report else []
    how += [f"{steps} sampling steps"] if steps > 1 else []
    how += [f"{report['execute']} actions a plan"] if report["execute"] > 1 else []
    how += ["each score is the best reward"] if report["scored_by"] == "max" else []
    key, scale = ("human_normalised", "human %") if "game" in report else ("normalised", "expert %")
    what = report["method"] if report["policy"] in IMITATION else facts_of(report["policy"]).title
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
        target = "-" if row["target_return"] is None else f"{row['target_return']:g}"
        figures = f"{target:>9} {mean} {std} {share:>8} {sum(row['cut']):>4}"
        lines.append(f"{figures}  {' '.join(scores[:SHOWN])}{' ...' if scores[SHOWN:] else ''}")
    if report["target_unit"] == "clipped":
        lines.append("Targets count clipped rewards, as the data does.")
    return "\n".join(lines)
