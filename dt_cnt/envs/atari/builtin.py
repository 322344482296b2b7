"""The built-in data: scripted play, made worse by random actions, from novice to good."""

import itertools
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.store import Store
from dt_cnt.data.writer import save_episodes
from dt_cnt.envs.atari.players import LADDERS, PLAYERS
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.runtime import forks, limits

RECIPE = 2  # rises when a player or a ladder changes, so that older recordings are not reused
STEPS_A_PROCESS = 5000  # at the least
MAX_PROCESSES = 8  # about what one writer can compress for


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


def builtin_name(game: str, transitions: int, seed: int, recipe: int = RECIPE) -> str:
    return f"{game}-scripted-v{recipe}-{transitions}-seed{seed}.h5"


class Recorder:
    """The seed decides when each action sticks, so `verify` can repeat a recording exactly."""

    def __init__(self, game: str, seed: int) -> None:
        from dt_cnt.envs.atari.emulator import ReseedableEnv

        self.game, self.seed, self.env = game, seed, ReseedableEnv(game, Emulation())

    def start(self, index: int) -> np.ndarray:
        """Return that game's first frame."""
        # A stream of its own, so that all cores can record, and no seed of play repeats a game.
        self._rng = np.random.default_rng([self.seed, *b"builtin", index])
        return self.env.reset(seed=int(self._rng.integers(2**32, 2**62)))[0]

    def play(self, index: int) -> Episode:
        """Play a whole game, on its rung of the ladder."""
        env, ladder, ram = self.env, LADDERS[self.game], np.zeros(128, np.uint8)
        player, epsilon = PLAYERS[self.game](), ladder[index % len(ladder)]
        frame, action = self.start(index), 0
        frames, actions, rewards, over, cut = [], [], [], False, False
        while not (over or cut):
            env.ale.getRAM(ram)
            action = player(ram.tolist(), action)
            if self._rng.random() < epsilon:
                action = int(self._rng.integers(len(env.action_set)))
            frames.append(frame)
            frame, reward, over, cut, _ = env.step(action)
            actions.append(action)
            rewards.append(reward)
        return Episode(np.stack(frames), np.array(actions), np.array(rewards), over, epsilon)


def _games(recorder: Recorder, processes: int) -> Generator[Episode, None, None]:
    """Yield games in order, without end."""
    if processes == 1 or not forks.allowed():
        return (recorder.play(index) for index in itertools.count())
    return forks.in_order(recorder.play, processes)


def scripted_episodes(
    recorder: Recorder, transitions: int, processes: int
) -> Generator[Episode, None, None]:
    """Yield whole games until there are enough steps. They are the same for any `processes`."""
    steps = 0
    with closing(_games(recorder, processes)) as games:
        while steps < transitions:
            episode = next(games)
            steps += len(episode)
            yield episode


def record_builtin(path: Path, game: str, transitions: int, seed: int) -> Store:
    provenance = builtin_provenance(game, transitions, seed)
    processes = min(limits.cores(), -(-transitions // STEPS_A_PROCESS), MAX_PROCESSES)
    with closing(scripted_episodes(Recorder(game, seed), transitions, processes)) as games:
        store = save_episodes(path, games, provenance, "Recording", transitions)
    if len(store) < len(LADDERS[game]):
        say(
            f"{path} has {len(store)} of the {len(LADDERS[game])} games that lead from novice to "
            f"good play, so it holds {'no' if len(store) == 1 else 'little'} spread of returns for "
            "a target to choose from. Raise --transitions."
        )
    return store
