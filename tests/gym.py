"""Episodes of Gymnasium tasks, and the files that other tools keep them in."""

import json
from pathlib import Path

import h5py
import numpy as np

import dt_cnt
from dt_cnt.data.spaces import mapped
from tests.helpers import TINY, as_flags

SHORT = TINY | {"steps": 2, "eval_episodes": 1, "eval.max_steps": 7}
TRAIN = "train-gym", *as_flags(SHORT)


def play(env, episodes=3):
    env.action_space.seed(0)
    for seed in range(episodes):
        seen, steps, done = env.reset(seed=seed)[0], [], False
        while not done:
            action = env.action_space.sample()
            following, reward, over, cut, _ = env.step(action)
            steps.append((seen, action, reward))
            seen, done = following, over or cut
        observations, actions, rewards = zip(*steps, strict=True)
        yield (
            mapped(lambda *rows: np.array(rows), *observations),
            np.array(actions),
            np.array(rewards),
            over,
        )


def contents(store):
    return [(e.observations, e.actions, e.rewards, e.terminated) for e in store]


def trained_on(run="run"):
    return dt_cnt.open_store(json.loads(Path(run, "config.json").read_text())["data"]["store"])


def flat(episodes):
    names = "observations", "actions", "rewards"
    columns = {name: np.concatenate([e[i] for e in episodes]) for i, name in enumerate(names)}
    last = np.concatenate([np.arange(len(e[1])) == len(e[1]) - 1 for e in episodes])
    over = last & np.concatenate([[e[3]] * len(e[1]) for e in episodes])
    return columns | {"terminals": over, "timeouts": last & ~over}


def save(path, columns):
    if path.endswith(".npz"):
        return np.savez(path, **columns)
    with h5py.File(path, "w") as file:
        file.update(columns)
