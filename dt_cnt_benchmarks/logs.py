"""Measures the default policy for logs, and its estimate, against the problems' true returns.

Each finished pair of a problem and a seed is added to the results file, and a later call skips it.
"""

import argparse
import csv
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dt_cnt
from dt_cnt import progress
from dt_cnt.data.spaces import mapped
from dt_cnt.evaluation.policy import BatchedPolicy, rollout_generator
from dt_cnt.files import write_json
from dt_cnt_benchmarks.log_problems import PROBLEMS, Problem, Trajectory

FOLDER = Path("runs/logs")
TRUE_SEED, TRUE_STEPS = 10**6, 20_000  # Every policy and rule gets the same real episodes.
DT_UPDATES = 500


def write_logs(path: Path, episodes: list[Trajectory]) -> None:
    rows = [
        {"episode": number, **obs, "action": action, "reward": float(reward)}
        | {"terminated": int(time == len(one.obs) - 1)}
        for number, one in enumerate(episodes)
        for time, (obs, action, reward) in enumerate(
            zip(one.obs, one.actions, one.rewards, strict=True)
        )
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def returns_of(episodes: list[Trajectory]) -> np.ndarray:
    return np.array([sum(map(float, one.rewards)) for one in episodes])


def true_returns(problem: Problem, run: str, count: int, target: float | None = None) -> np.ndarray:
    """Return the policy's real returns. It acts as in `load_policy`, but on a batch."""
    policy = dt_cnt.load_policy(run)
    asked = policy.default_target if target is None else target
    generators = list(map(rollout_generator, range(count)))
    actor = BatchedPolicy(policy._agent, policy._config, [asked] * count, generators)
    before: list[Trajectory] = []

    def choose(alive: list[Trajectory]) -> list[Any]:
        if len(alive) < len(before):
            still = set(map(id, alive))
            actor.keep([place for place, one in enumerate(before) if id(one) in still])
        before[:] = alive
        obs = mapped(lambda *values: np.array(values), *(one.obs[-1] for one in alive))
        rewards = np.array([float(one.rewards[-1]) if one.rewards else 0.0 for one in alive])
        actions = actor.act(actor.spec.spaces.observation.checked(obs, "Observations"), rewards)
        return [np.asarray(action).item() for action in actions]

    return returns_of(problem.rollout(choose, TRUE_SEED, count))


def measure(name: str, problem: Problem, seed: int, estimates: bool, dt: bool) -> dict[str, Any]:
    """With `dt`, also estimate a briefly trained DT at its default target and at the lowest."""
    episodes = problem.run_rule(problem.logged, seed, problem.episodes)
    data = FOLDER / f"{name}-{seed}.csv"
    if not data.exists():
        write_logs(data, episodes)
    count = max(TRUE_STEPS * len(episodes) // sum(len(one.obs) for one in episodes), 500)
    logs, good = (returns_of(problem.run_rule(x, TRUE_SEED, count)) for x in problem[1:3])
    chosen = {"data": data, "seed": seed, "eval_episodes": 0}
    start = time.process_time()
    run = dt_cnt.train_gym(chosen | {"out": data.with_suffix("")})["run"]
    policies = dt_cnt.estimate(run)["policies"] if estimates else [{"run": run}]
    seconds, logged = time.process_time() - start, returns_of(episodes)
    if estimates and dt:
        imitation = {"policy": "dt", "steps": DT_UPDATES, "out": FOLDER / f"{name}-{seed}-dt"}
        other = dt_cnt.train_gym(chosen | imitation)["run"]
        targets = [dt_cnt.load_policy(other).default_target, logged.min()]
        policies += dt_cnt.estimate(other, target_return=targets)["policies"]
    for one in policies:
        real = true_returns(problem, one["run"], count, one.get("target_return"))
        one |= {"truth": real.mean(), "truth_error": real.std() / count**0.5}
        one["gain_error"] = (real - logs).std() / count**0.5
    about = {"logs": logs.mean(), "good": good.mean(), "range": np.ptp(logged)}
    return about | {"cpu_seconds": seconds, "policies": policies}


def row(name: str, runs: list[dict[str, Any]]) -> str:
    logs, good = runs[0]["logs"], runs[0]["good"]
    own = np.array([run["policies"][0]["truth"] for run in runs])
    shares = (own - logs) / (good - logs) if good != logs else None
    judged = [(one, run["range"]) for run in runs for one in run["policies"] if "declined" in one]
    given = [(one, size) for one, size in judged if not one["declined"]]
    held = sum(x["low"] <= x["truth"] <= x["high"] for x, _ in given)
    worst = max((abs(x["estimate"] - x["truth"]) / size for x, size in given), default=0)
    cells = [name, f"{logs:.4g}", f"{good:.4g}", f"{own.mean():.4g}"]
    cells += ["-" if shares is None else f"{shares.mean():.0%} ({shares.min():.0%})"]
    cells += [f"{len(given)} of {len(judged)}", str(held), f"{worst:.2f}"]
    return f"| {' | '.join(cells)} |"


def main(problems: dict[str, Problem] = PROBLEMS) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="tune on 100 and up")
    parser.add_argument("--estimated", type=int, default=5, help="estimate the first N seeds")
    parser.add_argument("--no-dt", action="store_true", help="estimate only the default policy")
    parser.add_argument("--problems", nargs="+", default=list(problems), choices=list(problems))
    args = parser.parse_args()
    torch.set_num_threads(1)
    found = json.loads(args.results.read_text()) if args.results.exists() else {}
    for place, seed in enumerate(args.seeds):
        for name in (name for name in args.problems if str(seed) not in found.get(name, {})):
            with progress.silenced():
                figures = measure(
                    name, problems[name], seed, place < args.estimated, not args.no_dt
                )
            found.setdefault(name, {})[str(seed)] = figures
            write_json(args.results, found)
    print(
        "| problem | logs | good rule | policy | share (least) | estimated | held | worst error |"
    )
    print("\n".join(row(name, list(found[name].values())) for name in problems if name in found))


if __name__ == "__main__":
    main()
