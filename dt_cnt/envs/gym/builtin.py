"""Recording the built-in Gymnasium data: a scripted policy, mixed with random actions."""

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

RECIPE = 2  # raise this when the recordings change, so that old ones are not reused
Rng = np.random.Generator
Player = Callable[[np.ndarray, Rng], Any]


def _cart_pole(state: np.ndarray, rng: Rng) -> int:
    """Push the cart under the pole, with a lean towards the middle."""
    return int(state @ [0.1, 0.3, 3, 1] > 0)


def _pendulum(state: np.ndarray, rng: Rng) -> list[float]:
    """Swing the pendulum until it has the energy to stand up, and then balance it."""
    cos, sin, speed = state.tolist()
    if cos > 0.85:
        return [-10 * math.atan2(sin, cos) - 2 * speed]
    energy_deficit = 15 * (1 - cos) - speed**2 / 2
    return [energy_deficit * math.copysign(1, speed)]


def _obstacle(state: np.ndarray, rng: Rng) -> list[float]:
    """Pick a side at random, pass the wall on that side, and then return to the middle."""
    x, row = state[0], round(state[1] * obstacle.STEPS)
    side = np.sign(x) if row else rng.choice([-1, 1])
    aim = 0.4 * side if row < obstacle.WALL_ROWS[-1] else 0
    return [np.clip((aim - x) / obstacle.SPEED, -0.9, 0.9) + rng.normal(0, 0.04)]


def _epsilon_greedy(
    player: Player, epsilons: tuple[float, ...], env: Any, transitions: int, rng: Rng
) -> Iterator[Episode]:
    """Yield episodes in which `player` acts at random with each probability in turn."""
    space = env.action_space
    space.seed(int(rng.integers(2**32)))
    for epsilon in itertools.cycle(epsilons):
        state = env.reset(seed=int(rng.integers(2**32, 2**62)))[0]
        steps, terminated, truncated = [], False, False
        while not (terminated or truncated):
            action = space.sample() if rng.random() < epsilon else player(state, rng)
            if space.shape:
                action = np.clip(action, space.low, space.high).astype(space.dtype)
            next_state, reward, terminated, truncated, _ = env.step(action)
            steps.append((state, action, reward))
            state = next_state
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        yield Episode(observations, actions, rewards, terminated, epsilon, state)
        if (transitions := transitions - len(steps)) <= 0:
            return


class BuiltinData(NamedTuple):
    episodes: Callable[[Any, int, Rng], Iterator[Episode]]  # given (env, transitions, rng)
    transitions: int  # the default size


CART_POLE_EPSILONS, PENDULUM_EPSILONS = (0, 1, 0.7, 0.2, 0.8, 0.6, 0.4, 1), (0, 1, 0.1, 0.6, 0, 0.3)
RECORDINGS = {
    "CartPole-v1": BuiltinData(partial(_epsilon_greedy, _cart_pole, CART_POLE_EPSILONS), 20_000),
    "Pendulum-v1": BuiltinData(partial(_epsilon_greedy, _pendulum, PENDULUM_EPSILONS), 40_000),
    obstacle.ID: BuiltinData(partial(_epsilon_greedy, _obstacle, (0,)), 12_000),
    **{name: BuiltinData(maze.walk, maze.LAYOUTS[x].transitions) for name, x in maze.IDS.items()},
}


def recording(name: str) -> BuiltinData:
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
        # The data has its own random stream, so that no evaluation seed repeats its episodes.
        episodes = script.episodes(env, size, np.random.default_rng([seed, *b"builtin"]))
        return save_episodes(path, episodes, provenance, "Recording", size)
