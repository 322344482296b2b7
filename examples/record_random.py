"""Record 100,000 steps of a random policy: data that a critic can improve on, and cloning cannot.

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
        observations, actions, rewards = [env.reset(seed=10**6 + len(episodes))[0]], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(env.action_space.sample())
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        arrays = np.array(observations), np.array(actions), np.array(rewards)
        episodes.append(dt_cnt.Episode(*arrays, terminated))
        steps -= len(actions)
    print(dt_cnt.write_store(out, episodes, env=env))


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2])
