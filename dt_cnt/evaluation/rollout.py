"""Rolling out whole episodes, and reporting their scores."""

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
from dt_cnt.data.episode import Episode
from dt_cnt.data.spaces import mapped
from dt_cnt.evaluation import recording, workers
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.evaluation.policy import BatchedPolicy, as_reward, rollout_generator
from dt_cnt.progress import Progress, say
from dt_cnt.runs import run_of
from dt_cnt.settings.algorithms import IMITATION, facts_of

DEFAULT_NUM_ENVS = 50
MAX_PRINTED_SCORES = 30  # for each target return; the JSON report has them all
ROUND_STEPS = 30  # environment steps between two updates of the progress bar


@dataclass
class Rollout:
    """One evaluation episode, which may still be in progress."""

    target: float | None  # the target return
    seed: int
    score: float = 0.0  # the sum of the raw rewards
    clipped_score: float = 0.0
    best_reward: float = -math.inf
    steps: int = 0
    hit_step_limit: bool = False  # the evaluation truncated it before the task's own end
    filmed: bool = False  # if so, `moves` has each action and its return-to-go, for a video
    moves: list[tuple[Any, float]] = field(default_factory=list)
    # For a filmed agent: its action probabilities at each step, or its continuous action. Their
    # rounding depends on the batch, so they are not compared.
    outputs: list[list[float]] = field(default_factory=list, compare=False)
    episode: Episode | None = None  # with --record, all of its steps, once it has ended


class Controller(Protocol):
    """Any object that chooses actions for one episode at a time, such as a scripted policy."""

    def reset(self, target_return: Any, *, seed: Any) -> Any: ...

    def act(self, observation: Any, reward: float, /) -> Any: ...


Player = Agent | Controller


class _ControllerBatch:
    """Gives a controller the interface of `BatchedPolicy`, for a batch of one episode."""

    def __init__(self, controller: Controller, rollout: Rollout) -> None:
        self.controller, self.rollout = controller, rollout
        controller.reset(rollout.target, seed=rollout.seed)

    def act(self, observations: list[Any], rewards: np.ndarray) -> list[Any]:
        return [self.controller.act(observations[0], float(rewards[0]))]

    def remaining(self, episode: int) -> float:
        return (self.rollout.target or 0) - self.rollout.score


def _run_batch(
    player: Player, config: EvalConfig, rollouts: Sequence[Rollout], record: bool
) -> Iterator[list[Rollout]]:
    """Step the episodes in lockstep. Every ROUND_STEPS steps, yield those that have just ended."""
    ended, step_limit = [], config.environment.truncates_at(config.overrides)
    live: list[tuple[Rollout, Any, list[recording.Step]]]
    live = [(rollout, config.make_env(), []) for rollout in rollouts]
    observations = [env.reset(seed=rollout.seed)[0] for rollout, env, _ in live]
    rewards = np.zeros(len(live))
    batch: BatchedPolicy | _ControllerBatch
    if isinstance(player, Agent):
        generators = [rollout_generator(rollout.seed) for rollout in rollouts]
        batch = BatchedPolicy(player, config, [r.target or 0 for r in rollouts], generators)
    else:
        batch = _ControllerBatch(player, *rollouts)
    while live:
        continuing = []
        shown = observations
        if isinstance(batch, BatchedPolicy):  # an agent takes them stacked
            shown = mapped(lambda *each: np.stack(each), *observations)
        for i, action in enumerate(batch.act(shown, rewards)):
            rollout, env, steps = live[i]
            before = recording.copied(observations[i]) if record else None
            observations[i], reward, terminated, truncated, _ = env.step(action)
            rewards[i] = reward = as_reward(reward, "The environment's")
            rollout.score += reward
            rollout.clipped_score += max(-1, min(reward, 1))
            rollout.best_reward = max(rollout.best_reward, reward)
            rollout.steps += 1
            rollout.hit_step_limit = rollout.steps == step_limit and not terminated
            if rollout.filmed:
                rollout.moves.append((action, batch.remaining(i)))
                if isinstance(batch, BatchedPolicy):
                    rollout.outputs.append(batch.found[i].tolist())
            if record:
                steps.append(recording.Step(before, np.array(action), reward))
            if terminated or truncated:
                if record:
                    ending = observations[i], bool(terminated), config.environment
                    rollout.episode = recording.as_episode(steps, *ending)
                ended.append(rollout)
                env.close()
            else:
                continuing.append(i)
        if len(continuing) < len(live):
            live, rewards = [live[i] for i in continuing], rewards[continuing]
            observations = [observations[i] for i in continuing]
            if isinstance(batch, BatchedPolicy):
                batch.keep(continuing)
        if not live or rollout.steps % ROUND_STEPS == 0:
            yield ended
            ended = []


def _summarise(config: EvalConfig, rollouts: list[Rollout]) -> dict[str, Any]:
    scores = [r.best_reward if config.score == "max" else r.score for r in rollouts]
    mean = statistics.fmean(scores)
    return {
        "target_return": rollouts[0].target,
        "returns": scores,
        "mean": mean,
        "std": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        **(config.environment.normalised(mean) if config.score == "sum" else {}),
        "clipped_returns": [rollout.clipped_score for rollout in rollouts],
        "steps": [rollout.steps for rollout in rollouts],
        "cut": [rollout.hit_step_limit for rollout in rollouts],
    }


def _describe_player(player: Player, config: EvalConfig) -> dict[str, Any]:
    if not isinstance(player, Agent):
        return {"policy": type(player).__name__}
    return {
        "policy": player.card.model.policy,
        "method": player.card.cnt.method,
        "source": player.card.source,
        "update": player.card.update,
        "temperature": config.options.temperature,
        "sample_steps": config.options.sample_steps,
        "execute": config.options.execute,
    }


def _finished(
    player: Player, config: EvalConfig, todo: list[Rollout], size: int, record: bool
) -> Iterator[Rollout]:
    """Run `size` episodes at a time, and yield them in the order of `todo`."""
    with Progress("Evaluating", len(todo), "episodes") as progress:
        for first in range(0, len(todo), size):
            chunk = todo[first : first + size]
            ended: dict[tuple[float | None, int], Rollout] = {}
            batches = workers.split(player, chunk) if isinstance(player, Agent) else [chunk]
            jobs = [_run_batch(player, config, batch, record) for batch in batches]
            with closing(workers.in_rounds(jobs)) as rounds:
                for number, by_worker in enumerate(rounds, 1):
                    progress.note = f"step {number * ROUND_STEPS:,}"
                    progress.advance(sum(map(len, by_worker)))
                    ended |= {(r.target, r.seed): r for some in by_worker for r in some}
            yield from (ended[r.target, r.seed] for r in chunk)  # a worker returns copies


def roll_out(
    player: Player,
    config: EvalConfig,
    seeds: Sequence[int],
    targets: Sequence[float | None] = (),
    num_envs: int | None = None,
    record: Path | None = None,
) -> tuple[dict[str, Any], list[Rollout]]:
    """Run an episode for each target and seed. Return the report and each target's first one.

    With `record`, also write the episodes to that store.
    """
    targets = targets or [config.default_target]
    todo = [Rollout(t, seed, filmed=seed == seeds[0]) for t in targets for seed in seeds]
    size = num_envs or (recording.NUM_ENVS if record else DEFAULT_NUM_ENVS)
    played = _finished(player, config, todo, size if isinstance(player, Agent) else 1, bool(record))
    finished: dict[tuple[float | None, int], Rollout] = {}

    def episodes() -> Iterator[Episode]:
        for one in played:
            if one.episode and (one.target, one.seed) not in finished:
                yield one.episode
            finished[one.target, one.seed], one.episode = one, None

    if record:
        recording.save(record, episodes(), config, seeds)
    finished |= {(one.target, one.seed): one for one in played}
    by_target = [[finished[target, seed] for seed in seeds] for target in targets]
    report = {
        **config.environment.described(config.overrides),
        **_describe_player(player, config),
        "protocol": config.overrides.protocol,
        "target_unit": "clipped" if config.options.clip_rewards else "raw",
        "scored_by": config.score,
        "seeds": list(seeds),
        "targets": [_summarise(config, rollouts) for rollouts in by_target],
    }
    return report, [rollouts[0] for rollouts in by_target]


def save_report(model: Path, report: dict[str, Any], kind: str = "rollout") -> None:
    """Save the report in the run folder's `evals`, if the model file belongs to a run."""
    if run := run_of(model):
        try:
            run.write(run.evals / f"{kind}-{report['update']:09d}-{time.time_ns()}.json", report)
        except OSError as error:
            say(f"The scores could not be saved in {run.evals}: {error.strerror}.")


def format_report(report: dict[str, Any]) -> str:
    seeds, steps, atari = report["seeds"], report["sample_steps"], "game" in report
    notes = [f"protocol {report['protocol']}"] if atari else []
    notes += [f"{steps} sampling steps"] if steps > 1 else []
    notes += [f"{report['execute']} actions per chunk"] if report["execute"] > 1 else []
    notes += ["each score is the episode's highest reward"] if report["scored_by"] == "max" else []
    key, heading = ("human_normalised", "human %") if atari else ("normalised", "expert %")
    name = report["method"] if report["policy"] in IMITATION else facts_of(report["policy"]).title
    lines = [
        f"{report.get('game') or report['env']}, {name}, trained on {report['source']} data for "
        f"{report['update']:,} updates; {', '.join([*notes, f'seeds {seeds[0]}-{seeds[-1]}'])}",
        f"{'target':>9} {'mean':>9} {'std':>9} {heading:>8} {'cut':>4}  raw scores",
    ]
    for row in report["targets"]:
        normalised = "-" if row.get(key) is None else f"{row[key]:.1f}"
        small = max(map(abs, row["returns"])) < 10 and not atari
        mean, std = (format(row[k], ">9.2f" if small else ">9.1f") for k in ("mean", "std"))
        scores = [format(score, ".2g" if small else ".0f") for score in row["returns"]]
        scores[MAX_PRINTED_SCORES:] = ["..."] if len(scores) > MAX_PRINTED_SCORES else []
        target = "-" if row["target_return"] is None else f"{row['target_return']:g}"
        figures = f"{target:>9} {mean} {std} {normalised:>8} {sum(row['cut']):>4}"
        lines.append(f"{figures}  {' '.join(scores)}")
    if report["target_unit"] == "clipped":
        lines.append("Target returns count clipped rewards, as the training data does.")
    return "\n".join(lines)
