"""A simulated greenhouse heater, for docs/logs.md. Training sees only its CSV log.

python examples/greenhouse.py log greenhouse.csv
python examples/greenhouse.py score runs/NAME
"""

import csv
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dt_cnt

STEPS = 48  # half-hours of a day
PRICES = {"day": 1.0, "night": 0.3}
Obs = dict[str, Any]  # an observation
Controller = Callable[[Obs, float], Any]  # (observation, last reward) -> valve opening


def day(choose: Controller, rng: np.random.Generator) -> Iterator[tuple[Obs, float, float]]:
    """Yield each step: the observation, how far the valve was opened, and the reward."""
    obs: Obs = {"inside": rng.uniform(15, 25), "outside": rng.uniform(0, 15), "tariff": "night"}
    reward = 0.0
    for _ in range(STEPS):
        valve = float(np.clip(choose(obs, reward), 0, 1))
        inside, outside, tariff = obs.values()
        inside += 0.1 * (outside - inside) + 3 * valve + rng.normal(0, 0.4)
        inside -= 3 * (rng.random() < 0.05)  # someone leaves the door open
        reward = -PRICES[tariff] * valve - 0.2 * (inside - 21) ** 2
        yield obs, valve, reward
        outside += 0.05 * (8 - outside) + rng.normal(0, 0.7)
        if rng.random() < 0.1:
            tariff = "day" if tariff == "night" else "night"
        obs = {"inside": inside, "outside": outside, "tariff": tariff}


def log(path: str, days: int = 1000) -> None:
    """Write the log. Each day's behaviour policy is a noisy thermostat with a random set point."""
    rng = np.random.default_rng(0)
    with open(path, "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", "step", "inside", "outside", "tariff", "valve", "reward"])
        for number in range(days):
            goal, gain = rng.uniform(16, 26), rng.uniform(0.02, 0.3)

            def thermostat(obs: Obs, _: float, goal: float = goal, gain: float = gain) -> Any:
                return 0.4 + gain * (goal - obs["inside"]) + rng.normal(0, 0.2)

            for step, (obs, valve, reward) in enumerate(day(thermostat, rng)):
                table.writerow([number, step, *obs.values(), valve, reward])


def score(run: str, target: float | None = None, days: int = 100) -> float:
    """Return a policy's mean return in the simulated greenhouse itself."""
    policy, total = dt_cnt.load_policy(run), 0.0
    for seed in range(days):
        policy.reset(target, seed=seed)
        steps = day(lambda *given: policy.act(*given).item(), np.random.default_rng([1, seed]))
        total += sum(reward for _, _, reward in steps)
    return total / days


if __name__ == "__main__":
    if sys.argv[1] == "log":
        log(sys.argv[2])
    else:
        print(f"{score(sys.argv[2]):.1f}")
