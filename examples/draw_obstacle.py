"""Draw the paths that the agents of a study take round the obstacle.

dt-cnt sweep gym-obstacle.toml --jobs 2
python examples/draw_obstacle.py runs/gym-obstacle obstacle.png
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

import dt_cnt

ARMS = {
    "baseline": "Squared error",
    "baseline+True": "Gaussian head",
    "cnt": "CNT, 1 step",
    "cnt+10": "CNT, 10 sampling steps",
}
EPISODES = 100


def draw(study: Path, out: Path) -> None:
    figure, panels = plt.subplots(1, len(ARMS), figsize=(9, 2.9), layout="constrained")
    for panel, (arm, title) in zip(panels, ARMS.items(), strict=True):
        run, arrived = study / f"seed=0,arm={arm}", 0.0
        policy, env = dt_cnt.load_policy(run), dt_cnt.make_env(run)
        for seed in range(EPISODES):
            policy.reset(seed=seed)
            path, reward, terminated = [env.reset(seed=seed)[0]], 0.0, False
            while not terminated:
                observation, reward, terminated, _, _ = env.step(policy.act(path[-1], reward))
                path.append(observation)
            arrived += reward
            panel.plot(
                *zip(*path, strict=True), color="#0072b2" if reward else "#d55e00", alpha=0.2
            )
        panel.fill_between([-0.3, 0.3], 4 / 12, 6 / 12, color="0.35")
        panel.plot([-0.15, 0.15], [1, 1], color="#009e73", linewidth=5)
        panel.set(xlim=(-0.6, 0.6), ylim=(0, 1.04), xticks=[], yticks=[], title=title)
        panel.set_xlabel(f"{arrived:.0f} of {EPISODES} reach the goal")
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
