"""The built-in data: scripted play, made worse by random actions, from novice to good."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.store import Store
from dt_cnt.data.writer import save_episodes
from dt_cnt.envs.atari.players import LADDERS, PLAYERS
from dt_cnt.errors import UserError
from dt_cnt.progress import say

if TYPE_CHECKING:
    from dt_cnt.envs.atari.emulator import AtariEnv

RECIPE = 1  # rises when a player or ladder changes, so that older recordings are not reused


def builtin_provenance(game: str, transitions: int, seed: int) -> Provenance:
    if game not in PLAYERS:
        raise UserError(
            f"There is built-in data only for {', '.join(PLAYERS)}. For {game}, get data with "
            "prepare-data download, import or collect, and pass it as --data."
        )
    return Provenance(
        game=game,
        source="scripted",
        rewards_clipped=False,
        origin={"format": "builtin", "recipe": RECIPE, "transitions": transitions, "seed": seed},
        episode_origin="epsilon",
    )


def builtin_name(game: str, transitions: int, seed: int) -> str:
    return f"{game}-scripted-v{RECIPE}-{transitions}-seed{seed}.h5"


def recorder(game: str, seed: int) -> tuple["AtariEnv", np.random.Generator]:
    """Return the emulator as a recording starts, and the stream of its random actions.

    The seed decides when each action sticks, so `verify` can repeat a recording exactly.
    """
    from dt_cnt.envs.atari.emulator import (
        AtariEnv,  # training on a store must not need the emulator
    )

    # A stream of its own, so that no evaluation seed replays a game of the data.
    rng = np.random.default_rng([seed, *b"builtin"])
    env = AtariEnv(game, Emulation())
    env.reset(seed=int(rng.integers(2**32, 2**62)))
    return env, rng


def scripted_episodes(game: str, transitions: int, seed: int) -> Iterator[Episode]:
    """Play whole games, each on the next rung of the ladder, until there are enough steps."""
    env, rng = recorder(game, seed)
    ram, steps = np.zeros(128, np.uint8), 0
    for epsilon in itertools.cycle(LADDERS[game]):
        player, frame, action = PLAYERS[game](), env.reset()[0], 0
        frames, actions, rewards, over, cut = [], [], [], False, False
        while not (over or cut):
            env.ale.getRAM(ram)
            action = player(ram.tolist(), action)
            if rng.random() < epsilon:
                action = int(rng.integers(len(env.action_set)))
            frames.append(frame)
            frame, reward, over, cut, _ = env.step(action)
            actions.append(action)
            rewards.append(reward)
        yield Episode(np.stack(frames), np.array(actions), np.array(rewards), over, epsilon)
        steps += len(actions)
        if steps >= transitions:
            return


def record_builtin(path: Path, game: str, transitions: int, seed: int) -> Store:
    provenance = builtin_provenance(game, transitions, seed)
    episodes = scripted_episodes(game, transitions, seed)
    store = save_episodes(path, episodes, provenance, "Recording", transitions)
    if len(store) < len(LADDERS[game]):
        say(
            f"{path} has {len(store)} of the {len(LADDERS[game])} games that lead from novice to "
            f"good play, so it holds {'no' if len(store) == 1 else 'little'} spread of returns for "
            "a target to choose from. Raise --transitions."
        )
    return store
