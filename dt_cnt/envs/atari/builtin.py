"""Recording the built-in Atari data: a scripted policy, mixed with random actions."""

import itertools
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import AtariProvenance
from dt_cnt.data.store import Store
from dt_cnt.data.writer import save_episodes
from dt_cnt.envs.atari.players import EPSILONS, PLAYERS
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.runtime import forks, limits

RECIPE = 2  # raise this when a player or its epsilons change, so that old recordings are not reused
MIN_STEPS_PER_PROCESS = 5000
MAX_PROCESSES = 8  # with more, the one process that compresses the frames cannot keep up


def builtin_provenance(game: str, transitions: int, seed: int) -> AtariProvenance:
    if game not in PLAYERS:
        raise UserError(
            f"There is built-in data only for {', '.join(PLAYERS)}. For {game}, train-atari "
            "without --data collects some, and so does prepare-data collect."
        )
    return AtariProvenance(
        game=game,
        source="scripted",
        rewards_clipped=False,
        origin={"format": "builtin", "recipe": RECIPE, "transitions": transitions, "seed": seed},
        episode_origin="epsilon",
    )


def builtin_name(game: str, transitions: int, seed: int, recipe: int = RECIPE) -> str:
    return f"{game}-scripted-v{recipe}-{transitions}-seed{seed}.h5"


class Recorder:
    """Records episodes. The seed also decides when actions stick, so `verify` can repeat them."""

    def __init__(self, game: str, seed: int) -> None:
        from dt_cnt.envs.atari.emulator import ReseedableEnv

        self.game, self.seed, self.env = game, seed, ReseedableEnv(game, Emulation())

    def start(self, index: int) -> np.ndarray:
        """Reset the emulator for the episode with this index, and return its first frame."""
        # Each episode has its own random stream, and a seed above any that evaluation uses.
        self._rng = np.random.default_rng([self.seed, *b"builtin", index])
        return self.env.reset(seed=int(self._rng.integers(2**32, 2**62)))[0]

    def play(self, index: int) -> Episode:
        """Record one episode. Its index picks its epsilon, the probability of a random action."""
        env, epsilons, ram = self.env, EPSILONS[self.game], np.zeros(128, np.uint8)
        player, epsilon = PLAYERS[self.game](), epsilons[index % len(epsilons)]
        frame, action = self.start(index), 0
        frames, actions, rewards, terminated, truncated = [], [], [], False, False
        while not (terminated or truncated):
            env.ale.getRAM(ram)
            action = player(ram.tolist(), action)
            if self._rng.random() < epsilon:
                action = int(self._rng.integers(len(env.action_set)))
            frames.append(frame)
            frame, reward, terminated, truncated, _ = env.step(action)
            actions.append(action)
            rewards.append(reward)
        return Episode(np.stack(frames), np.array(actions), np.array(rewards), terminated, epsilon)


def scripted_episodes(
    recorder: Recorder, transitions: int, processes: int
) -> Generator[Episode, None, None]:
    """Yield episodes until they total `transitions` steps. `processes` does not change them."""
    steps, episodes = 0, (recorder.play(index) for index in itertools.count())
    if processes > 1 and forks.allowed():
        episodes = forks.in_order(recorder.play, processes)
    with closing(episodes):
        while steps < transitions:
            episode = next(episodes)
            steps += len(episode)
            yield episode


def record_builtin(path: Path, game: str, transitions: int, seed: int) -> Store:
    provenance = builtin_provenance(game, transitions, seed)
    processes = min(limits.cores(), -(-transitions // MIN_STEPS_PER_PROCESS), MAX_PROCESSES)
    with closing(scripted_episodes(Recorder(game, seed), transitions, processes)) as episodes:
        store = save_episodes(path, episodes, provenance, "Recording", transitions)
    if len(store) < len(EPSILONS[game]):
        say(
            f"{path} has {len(store)} of the {len(EPSILONS[game])} games that lead from novice to "
            f"good play, so it holds {'no' if len(store) == 1 else 'little'} range of returns for "
            "the model to condition on. Raise --transitions."
        )
    return store
