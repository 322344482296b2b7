"""The DQN's replay buffer: a ring of unstacked frames for each emulator, called a lane."""

from collections.abc import Collection

import numpy as np
import torch

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK
from dt_cnt.data.episode import Episode
from dt_cnt.data.transitions import TransitionBatch
from dt_cnt.training.collector.games import Step


class Replay:
    def __init__(
        self,
        capacity: int,
        lanes: int,
        horizon: int,
        discount: float,
        terminal_on_life_loss: bool = False,
    ) -> None:
        self.terminal_on_life_loss = terminal_on_life_loss
        self.size = max(capacity // lanes, 2 * (FRAME_STACK + horizon))
        self.horizon, self.discount = horizon, discount
        self.counts = np.zeros(lanes, np.int64)  # steps ever added to each lane
        self.frames = np.zeros((lanes, self.size, *FRAME_SHAPE), np.uint8)
        self.actions = np.zeros((lanes, self.size), np.int64)
        self.rewards = np.zeros((lanes, self.size), np.float32)
        self.ends = np.zeros((lanes, self.size), bool)  # of games
        self.terminal = np.zeros((lanes, self.size), bool)  # where TD targets do not bootstrap
        self.ages = np.zeros((lanes, self.size), np.int32)  # the step's time in its episode

    def add(self, lane: int, step: Step) -> None:
        row = self.counts[lane] % self.size
        first = self.counts[lane] == 0 or self.ends[lane, row - 1]
        self.ages[lane, row] = 0 if first else self.ages[lane, row - 1] + 1
        self.frames[lane, row], self.actions[lane, row] = step.frame, step.action
        self.rewards[lane, row], self.ends[lane, row] = max(-1, min(step.reward, 1)), step.game_over
        self.terminal[lane, row] = step.game_over or (step.life_lost and self.terminal_on_life_loss)
        self.counts[lane] += 1

    def add_episode(self, episode: Episode, lives_lost: Collection[int] = ()) -> None:
        lane, last = int(self.counts.argmin()), len(episode) - 1
        for t, frame in enumerate(episode.frames):
            action, reward = episode.actions[t], episode.rewards[t]
            self.add(lane, Step(frame, action, reward, t == last, t in lives_lost))

    def seen(self, about: int | None = None) -> torch.Tensor:
        """Return the frames (N, 84, 84) of the steps that every lane has reached.

        With `about`, return an evenly spaced sample of at least that many, to save memory.
        """
        rows = min(self.counts.min(), self.size)
        total = len(self.counts) * rows
        chosen = np.arange(0, total, max(total // (about or total), 1))
        return torch.from_numpy(self.frames[chosen // rows, chosen % rows])

    def ready(self) -> bool:
        return bool(self.counts.min() > self.horizon)

    def sample(self, count: int, rng: np.random.Generator) -> TransitionBatch:
        lanes = rng.integers(len(self.counts), size=count)
        added = self.counts[lanes]
        oldest = np.where(added > self.size, added - self.size + FRAME_STACK - 1, 0)
        return self.gather(lanes, rng.integers(oldest, added - self.horizon))

    def gather(self, lanes: np.ndarray, times: np.ndarray) -> TransitionBatch:
        """Return windows of one transition. Each `walk` has only its first and its last state."""
        ahead = (times[:, None] + np.arange(self.horizon + 1)) % self.size
        going = np.cumprod(~self.terminal[lanes[:, None], ahead[:, :-1]], axis=1)  # after each step
        weights = np.insert(going, 0, 1, axis=1) * self.discount ** np.arange(self.horizon + 1)
        rewards = (self.rewards[lanes[:, None], ahead[:, :-1]] * weights[:, :-1]).sum(axis=1)

        newest, back = ahead[:, [0, -1], None], np.arange(FRAME_STACK)[::-1]
        states = self.frames[lanes[:, None, None], (newest - back) % self.size]
        states[back > self.ages[lanes[:, None, None], newest]] = 0  # before the episode began
        actions, mask = self.actions[lanes, ahead[:, 0]], np.ones(len(lanes), bool)
        columns = actions, rewards.astype(np.float32), weights[:, -1].astype(np.float32), mask
        return TransitionBatch(
            torch.from_numpy(states), *(torch.from_numpy(x)[:, None] for x in columns)
        )
