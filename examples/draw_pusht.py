"""Draw a Push-T agent's first few episodes: the agent's path, and the block's poses along it.

python examples/draw_pusht.py runs/pusht pusht.png
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import dt_cnt

STARTS = 4


def draw(run: str, out: str) -> None:
    policy = dt_cnt.load_policy(run)
    env = dt_cnt.make_env(run, env="gym_pusht:gym_pusht/PushT-v0")
    figure, panels = plt.subplots(1, STARTS, figsize=(9, 2.6), layout="constrained")
    for seed, panel in enumerate(panels):
        policy.reset(seed=seed)
        steps, best, terminated, truncated = [env.reset(seed=seed)[0]], 0.0, False, False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = env.step(policy.act(steps[-1]))
            steps.append(observation)
            best = max(best, reward)
        # The x and the y of each of the T's two rectangles.
        blocks = [np.vstack(step["environment_state"].reshape(2, 4, 2).mT) for step in steps]
        for block in blocks[::15]:
            panel.fill(*block, color="0.5", alpha=0.12, linewidth=0)
        panel.fill(*blocks[0], fill=False, linestyle=":")
        panel.fill(*blocks[-1], color="#009e73", alpha=0.8)
        panel.plot(*np.transpose([step["agent_pos"] for step in steps]), color="#0072b2", lw=0.8)
        panel.set(xlim=(0, 512), ylim=(512, 0), xticks=[], yticks=[], aspect=1)
        panel.set_xlabel(f"start {seed}: score {best:.2f}")
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    draw(*sys.argv[1:])
