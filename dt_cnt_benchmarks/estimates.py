"""Measures how well `estimate` and d3rlpy's FQE rank policies, against their real returns.

Each finished task is added to the results file, and a next_states call skips it.
"""

import argparse
import json
import runpy
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr

import dt_cnt
from dt_cnt.data.spaces import mapped
from dt_cnt.data.units import as_tensor
from dt_cnt.evaluation.estimation.logs import Logs, Scaler, flat, nested
from dt_cnt.files import write_json
from dt_cnt.runs import Run

ROOT = Path(__file__).parents[1]
FOLDER = Path("runs/estimates")
GREENHOUSE = runpy.run_path(str(ROOT / "examples/greenhouse.py"))
TASKS: dict[str, dict[str, Any]] = {
    "CartPole": {"env": "CartPole-v1"},
    "Pendulum": {"env": "Pendulum-v1"},
    "Hopper": {"env": "Hopper-v5", "data": "data/hopper.hdf5"},
    "greenhouse": {
        "data": "data/greenhouse.csv",
        "columns": {"observation": "inside,outside,tariff", "action": "valve"},
    },
}
TARGETS = 0.02, 0.2, 0.5, 1.0  # target returns, where 0 is the logs' worst and 1 is their best


def train_policies(task: str, seed: int) -> list[Path]:
    """Train a Decision Transformer, and other runs that keep five models. Return the folders."""
    arms = [("dt", 1000), ("iql", 1000), ("td3bc", 1000), ("iql", 100)]
    if task == "CartPole":  # It is soon solved, so only early models differ.
        arms = [("dt", 1000), ("iql", 25), ("cql", 50)]
    folders = [FOLDER / f"{task}-{policy}{steps}-{seed}" for policy, steps in arms]
    for (policy, steps), out in zip(arms, folders, strict=True):
        chosen = {"policy": policy, "steps": steps, "seed": seed, "eval_episodes": 0, "out": out}
        dt_cnt.train_gym(
            TASKS[task] | chosen | {"keep_every": steps // (1 if policy == "dt" else 5)}
        )
    return folders


def truth(task: str, run: str, target: float | None) -> float:
    if task == "greenhouse":
        return float(GREENHOUSE["score"](run, target))
    targets = [] if target is None else [target]
    count = 30 if task in ("Hopper", "CartPole") else 100
    return float(dt_cnt.evaluate(run, seeds=count, target_return=targets)["targets"][0]["mean"])


def actions_in(run: str, logs: Logs, states: np.ndarray) -> np.ndarray:
    """Return the actions (N, A) of a policy that reads only the current state."""
    policy = dt_cnt.load_policy(run)
    actor = policy._agent.algorithm.actor(policy.model, policy._config.options)
    seen, zeros = actor.spec.spaces.observation, torch.zeros(len(states))
    with torch.no_grad():
        shown = mapped(as_tensor, seen.nest, nested(seen, states))
        found = actor({"remaining": zeros, "steps": zeros}, shown, zeros, zeros, zeros)[0].numpy()
    return flat(logs.spaces.action, found.argmax(1) if logs.spaces.action.n else found)


def fqe(logs: Logs, runs: list[str]) -> list[float]:
    rows, choices = logs.logged, logs.spaces.action.n
    known = ~np.isnan(rows.changes[:, 0]) | rows.terminated
    next_states, states = (rows.states + np.nan_to_num(rows.changes))[known], Scaler(rows.states)

    def encode(actions: np.ndarray) -> torch.Tensor:
        chosen = torch.from_numpy(actions.argmax(1))
        return chosen if choices else Scaler(rows.actions).encode(actions)

    case = {
        "states": states.encode(rows.states[known]),
        "actions": encode(rows.actions[known]).reshape(len(next_states), -1).float(),
        "rewards": torch.tensor(rows.rewards[known] / np.abs(rows.rewards).mean() / 10).float(),
        "next_states": states.encode(next_states),
        "terminated": torch.tensor(rows.terminated[known, None]).float(),
        "starts": states.encode(logs.starts),
        "choices": choices,
        "policies": [
            {
                k: encode(actions_in(run, logs, x))
                for k, x in (("next", next_states), ("first", logs.starts))
            }
            for run in runs
        ],
    }
    torch.save(case, file := FOLDER / f"fqe-{logs.store.path.stem}.pt")
    command = [ROOT / ".venv-d3rlpy/bin/python", ROOT / "dt_cnt_benchmarks/fqe_peer.py", file]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return list(json.loads(printed.splitlines()[-1]))


def measure(task: str, seed: int, peer: bool = True) -> dict[str, Any]:
    if task == "greenhouse" and not (logged := Path(TASKS[task]["data"])).exists():
        logged.parent.mkdir(exist_ok=True)
        GREENHOUSE["log"](logged)
    runs = train_policies(task, seed)
    store = dt_cnt.open_store(Run.read(Run(runs[0]).config)["data"]["store"])
    targets = store.returns.min() + np.ptp(store.returns) * np.array(TARGETS)
    start = time.process_time()
    report = dt_cnt.estimate(runs, kept=True, target_return=targets.tolist())
    seconds, policies = time.process_time() - start, report["policies"]
    for one in policies:
        one["truth"] = truth(task, one["run"], one["target_return"])
    if peer:  # FQE cannot evaluate a policy that reads a history or a target return.
        markov = [one for one in policies if one["target_return"] is None]
        values = fqe(Logs(store, report["steps"]), [one["run"] for one in markov])
        for one, value in zip(markov, values, strict=True):
            one["fqe"] = value
    return report | {"cpu_seconds": seconds, "logged_steps": store.steps}


def ranking(policies: list[dict[str, Any]], key: str) -> str:
    """Format the rank correlation, and the top-ranked policy's regret over the range."""
    real, given = [p["truth"] for p in policies], [p for p in policies if p.get(key) is not None]
    if len(given) < 2:
        return "-"
    regret = (max(real) - max(given, key=lambda p: p[key])["truth"]) / np.ptp(real)
    correlation = spearmanr([p[key] for p in given], [p["truth"] for p in given]).statistic
    return f"{correlation:.2f}, {regret:.2f}"


def row(task: str, report: dict[str, Any]) -> str:
    policies = report["policies"]
    given, markov = ([p for p in policies if p.get(key) is not None] for key in ("estimate", "fqe"))
    held = sum(p["low"] <= p["truth"] <= p["high"] for p in given)
    cells = [task, f"{len(given)} of {len(policies)}", ranking(policies, "estimate"), str(held)]
    cells += [ranking(markov, "estimate"), ranking(markov, "fqe"), f"{report['cpu_seconds']:.0f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0, help="of the policies; tune on 100 and up")
    parser.add_argument("--no-peer", action="store_true", help="leave d3rlpy's FQE out")
    args = parser.parse_args()
    torch.set_num_threads(1)
    found = json.loads(args.results.read_text()) if args.results.exists() else {}
    for task in (task for task in TASKS if task not in found):
        found[task] = measure(task, args.seed, not args.no_peer)
        write_json(args.results, found)
    print("| task | estimated | ranking | intervals that held | on FQE's | FQE | CPU seconds |")
    print("\n".join(row(task, report) for task, report in found.items()))


if __name__ == "__main__":
    main()
