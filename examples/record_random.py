"""Record 100,000 steps of random play, which a critic can improve on and a copy cannot.

python examples/record_random.py Pendulum-v1 data/random-pendulum.h5
"""

import sys

import gymnasium
import numpy as np

import dt_cnt


def record(name: str, out: str, steps: int = 100_000) -> None:
    env = gymnasium.make(name)
    env.action_space.seed(0)
    episodes: list[dt_cnt.Episode] = []
    while steps > 0:
        seen, actions, rewards = [env.reset(seed=10**6 + len(episodes))[0]], [], []
        over = cut = False
        while not (over or cut):
            actions.append(env.action_space.sample())
            following, reward, over, cut, _ = env.step(actions[-1])
            seen.append(following)
            rewards.append(reward)
        episodes.append(dt_cnt.Episode(np.array(seen), np.array(actions), np.array(rewards), over))
        steps -= len(actions)
    print(dt_cnt.write_store(out, episodes, env=env))


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2])
