"""From a CSV file to a policy and its estimate, with no flag, against the problems' true returns.

Each problem's and seed's figures are added to the results file when they are whole, and are then
not taken again.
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
from dt_cnt.evaluation.policy import Histories, play_generator
from dt_cnt.files import write_json
from dt_cnt_benchmarks.log_problems import PROBLEMS, Played, Problem

FOLDER = Path("runs/logs")
TRUE_SEED, TRUE_STEPS = 10**6, 20_000  # the real episodes that every policy and rule plays
DT_UPDATES = 500


def write_logs(path: Path, played: list[Played]) -> None:
    rows = [
        {"episode": number, **seen, "action": action, "reward": float(reward)}
        | {"terminated": int(time == len(one.seen) - 1)}
        for number, one in enumerate(played)
        for time, (seen, action, reward) in enumerate(
            zip(one.seen, one.actions, one.rewards, strict=True)
        )
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def returns_of(played: list[Played]) -> np.ndarray:
    return np.array([sum(map(float, one.rewards)) for one in played])


def true_returns(problem: Problem, run: str, count: int, target: float | None = None) -> np.ndarray:
    """Play as `load_policy` would, but all episodes at once."""
    policy = dt_cnt.load_policy(run)
    asked = policy.default_target if target is None else target
    generators = list(map(play_generator, range(count)))
    games = Histories(policy._agent, policy._rules, [asked] * count, generators)
    before: list[Played] = []

    def choose(going: list[Played]) -> list[Any]:
        if len(going) < len(before):
            still = set(map(id, going))
            games.keep([place for place, one in enumerate(before) if id(one) in still])
        before[:] = going
        seen = mapped(lambda *values: np.array(values), *(one.seen[-1] for one in going))
        rewards = np.array([float(one.rewards[-1]) if one.rewards else 0.0 for one in going])
        actions = games.act(games.spec.spaces.observation.checked(seen, "Observations"), rewards)
        return [np.asarray(action).item() for action in actions]

    return returns_of(problem.play(choose, TRUE_SEED, count))


def measure(name: str, problem: Problem, seed: int, estimates: bool, dt: bool) -> dict[str, Any]:
    """A briefly trained DT gives two more policies: at its default target, and at the worst."""
    played, data = (
        problem.follow(problem.logged, seed, problem.episodes),
        FOLDER / f"{name}-{seed}.csv",
    )
    if not data.exists():
        write_logs(data, played)
    count = max(TRUE_STEPS * len(played) // sum(len(one.seen) for one in played), 500)
    logs, good = (returns_of(problem.follow(x, TRUE_SEED, count)) for x in problem[1:3])
    chosen = {"data": data, "seed": seed, "eval_episodes": 0}
    start = time.process_time()
    run = dt_cnt.train_gym(chosen | {"out": data.with_suffix("")})["run"]
    policies = dt_cnt.estimate(run)["policies"] if estimates else [{"run": run}]
    seconds, logged = time.process_time() - start, returns_of(played)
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
    # The truth is a mean of real episodes, and so has an interval of its own.
    held = sum(
        x["low"] - 2 * x["truth_error"] <= x["truth"] <= x["high"] + 2 * x["truth_error"]
        for x, _ in given
    )
    worst = max((abs(x["estimate"] - x["truth"]) / size for x, size in given), default=0)
    cells = [name, f"{logs:.4g}", f"{good:.4g}", f"{own.mean():.4g}"]
    cells += ["-" if shares is None else f"{shares.mean():.0%} ({shares.min():.0%})"]
    cells += [f"{len(given)} of {len(judged)}", str(held), f"{worst:.2f}"]
    return f"| {' | '.join(cells)} |"


def main(problems: dict[str, Problem] = PROBLEMS) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="tune on 100 and up")
    parser.add_argument("--estimated", type=int, default=5, help="so many seeds get estimates")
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
