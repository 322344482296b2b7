"""Several emulators stepped together, and the episodes that they finish."""

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_SIZE, FRAME_STACK, Emulation
from dt_cnt.data.atari.games import rom_id
from dt_cnt.data.episode import Episode
from dt_cnt.envs.atari.emulator import FRAME_SKIP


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
        self.stacks[:, -1:] = self._envs.reset(seed=seeds)[0]
        self._so_far: list[list[tuple[np.ndarray, int, float]]] = [[] for _ in seeds]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Episode]]:
        """Return the raw rewards, which games ended, and their episodes. Those start afresh."""
        frames, rewards, terminated, truncated, _ = self._envs.step(actions)
        ended, episodes = np.logical_or(terminated, truncated), []
        for i, steps in enumerate(self._so_far):
            steps.append((self.stacks[i, -1].copy(), actions[i], rewards[i]))
            if ended[i]:
                observed, taken, earned = map(np.array, zip(*steps, strict=True))
                episodes.append(Episode(observed, taken, earned, bool(terminated[i])))
                steps.clear()
        self.stacks = np.concatenate([self.stacks[:, 1:], frames], axis=1)
        self.stacks[ended, :-1] = 0
        return np.asarray(rewards), ended, episodes
