"""The built-in data outside Atari: scripted play, made worse by random actions."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dt_cnt.data.environment import Environment
from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.store import Store
from dt_cnt.data.writer import save_episodes
from dt_cnt.envs.gym import maze, obstacle
from dt_cnt.envs.gym.make import make, spaces_of
from dt_cnt.errors import UserError
from dt_cnt.files import DATA

RECIPE = 2  # rises when what is recorded changes, so that older recordings are not reused
Rng = np.random.Generator
Ladder = tuple[float, ...]  # the chance of a random action in successive episodes


def _cart_pole(seen: np.ndarray, rng: Rng) -> int:
    """Push the cart under the pole, with a lean towards the middle."""
    return int(seen @ [0.1, 0.3, 3, 1] > 0)


def _pendulum(seen: np.ndarray, rng: Rng) -> list[float]:
    """Swing until it has the energy to stand, then balance."""
    cos, sin, speed = seen.tolist()
    if cos > 0.85:
        return [-10 * math.atan2(sin, cos) - 2 * speed]
    lack = 15 * (1 - cos) - speed**2 / 2
    return [lack * math.copysign(1, speed)]


def _obstacle(seen: np.ndarray, rng: Rng) -> list[float]:
    """Toss a coin for the side, and come back to the middle behind the wall."""
    x, row = seen[0], round(seen[1] * obstacle.STEPS)
    side = np.sign(x) if row else rng.choice([-1, 1])
    aim = 0.4 * side if row < obstacle.WALL_ROWS[-1] else 0
    return [np.clip((aim - x) / obstacle.SPEED, -0.9, 0.9) + rng.normal(0, 0.04)]


def _laddered(
    player: Callable[[np.ndarray, Rng], Any], ladder: Ladder, env: Any, transitions: int, rng: Rng
) -> Iterator[Episode]:
    space = env.action_space
    space.seed(int(rng.integers(2**32)))
    for epsilon in itertools.cycle(ladder):
        seen = env.reset(seed=int(rng.integers(2**32, 2**62)))[0]
        steps, over, cut = [], False, False
        while not (over or cut):
            action = space.sample() if rng.random() < epsilon else player(seen, rng)
            if space.shape:
                action = np.clip(action, space.low, space.high).astype(space.dtype)
            following, reward, over, cut, _ = env.step(action)
            steps.append((seen, action, reward))
            seen = following
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        yield Episode(observations, actions, rewards, over, epsilon, seen)
        if (transitions := transitions - len(steps)) <= 0:
            return


class Recording(NamedTuple):
    episodes: Callable[[Any, int, Rng], Iterator[Episode]]
    transitions: int


RECORDINGS = {
    "CartPole-v1": Recording(
        partial(_laddered, _cart_pole, (0, 1, 0.7, 0.2, 0.8, 0.6, 0.4, 1)), 20_000
    ),
    "Pendulum-v1": Recording(partial(_laddered, _pendulum, (0, 1, 0.1, 0.6, 0, 0.3)), 40_000),
    obstacle.ID: Recording(partial(_laddered, _obstacle, (0,)), 12_000),
    **{name: Recording(maze.walk, maze.LAYOUTS[of].transitions) for name, of in maze.IDS.items()},
}


def recording(name: str) -> Recording:
    if name not in RECORDINGS:
        raise UserError(f"There is built-in data only for {', '.join(RECORDINGS)}. Pass --data.")
    return RECORDINGS[name]


def builtin_path(name: str, transitions: int | None, seed: int) -> Path:
    size = transitions or recording(name).transitions
    return DATA / f"{name.rpartition('/')[2]}-scripted-v{RECIPE}-{size}-seed{seed}.h5"


def builtin_provenance(name: str, transitions: int | None, seed: int) -> GymProvenance:
    size = transitions or recording(name).transitions
    with make(Environment(id=name), False) as env:
        return GymProvenance(
            source="scripted",
            spaces=spaces_of(env),
            env=Environment.of_spec(vars(env.spec)),
            origin={"format": "builtin", "recipe": RECIPE, "transitions": size, "seed": seed},
            episode_origin="" if name in maze.IDS else "epsilon",
        )


def record_builtin(path: Path, name: str, transitions: int | None, seed: int) -> Store:
    script, size = recording(name), transitions or recording(name).transitions
    with make(Environment(id=name), False) as env:
        provenance = builtin_provenance(name, size, seed)
        # A stream of its own, so that no evaluation seed replays an episode of the data.
        episodes = script.episodes(env, size, np.random.default_rng([seed, *b"builtin"]))
        return save_episodes(path, episodes, provenance, "Recording", size)
