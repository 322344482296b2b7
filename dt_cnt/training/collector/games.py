"""Several emulators stepped together, and the episodes that they finish."""

from typing import NamedTuple

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_SIZE, FRAME_STACK, Emulation
from dt_cnt.data.atari.games import rom_id
from dt_cnt.data.episode import Episode
from dt_cnt.envs.atari.emulator import FRAME_SKIP


class Step(NamedTuple):
    """One step of one emulator."""

    frame: np.ndarray
    action: int
    reward: float  # not clipped
    game_over: bool
    life_lost: bool


class Games:
    def __init__(self, game: str, seeds: np.ndarray, threads: int, protocol: Emulation) -> None:
        # Every option is passed, because the library's defaults are not DQN replay's.
        self._envs = AtariVectorEnv(
            rom_id(game),
            len(seeds),
            num_threads=min(threads, len(seeds)),
            max_num_frames_per_episode=protocol.max_steps * FRAME_SKIP,
            repeat_action_probability=protocol.sticky,
            full_action_space=False,
            autoreset_mode=AutoresetMode.SAME_STEP,
            img_height=FRAME_SIZE,
            img_width=FRAME_SIZE,
            grayscale=True,
            stack_num=1,
            frameskip=FRAME_SKIP,
            maxpool=protocol.max_pool,
            noop_max=protocol.noop_max,
            episodic_life=False,
            life_loss_info=False,
            reward_clipping=False,
            use_fire_reset=False,
        )
        self.stacks = np.zeros((len(seeds), FRAME_STACK, *FRAME_SHAPE), np.uint8)
        self.stacks[:, -1:], info = self._envs.reset(seed=seeds)
        self._lives = info["lives"]
        self._so_far: list[list[Step]] = [[] for _ in seeds]
        self.pending: np.ndarray | None = None  # the actions that the emulators are carrying out

    def send(self, actions: np.ndarray) -> None:
        """Start a step. The emulators run in their own threads, so this returns at once."""
        self._envs.send(actions)
        self.pending = actions

    def receive(self) -> tuple[list[Step], list[tuple[Episode, list[int]]]]:
        """Wait for the step. Return it, and each game that ended, with the steps that lost lives.

        An emulator whose game has ended starts a new one.
        """
        assert self.pending is not None
        frames, rewards, terminated, truncated, info = self._envs.recv()
        ended, finished = np.logical_or(terminated, truncated), []
        newest, lost = self.stacks[:, -1], info["lives"] < self._lives
        steps = list(map(Step, map(np.copy, newest), self.pending, rewards, ended, lost))
        for i, game in enumerate(self._so_far):
            game.append(steps[i])
            if ended[i]:
                observed, taken, earned, _, losses = map(np.array, zip(*game, strict=True))
                episode = Episode(observed, taken, earned, bool(terminated[i]))
                finished.append((episode, losses.nonzero()[0].tolist()))
                game.clear()
        self.stacks = np.concatenate([self.stacks[:, 1:], frames], axis=1)
        self.stacks[ended, :-1] = 0
        self._lives, self.pending = info["lives"], None
        return steps, finished
