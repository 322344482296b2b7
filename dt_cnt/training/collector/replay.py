"""The DQN's replay buffer: a ring of unstacked frames for each emulator, called a lane."""

from typing import NamedTuple

import numpy as np

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK
from dt_cnt.data.episode import Episode


class Transitions(NamedTuple):
    states: np.ndarray  # (B, 2, 4, 84, 84): the state, and the state `horizon` steps later
    actions: np.ndarray  # (B,)
    rewards: np.ndarray  # (B,) discounted sum over the horizon
    discounts: np.ndarray  # (B,) weight of the later state: 0 if the episode ended before it


class Replay:
    def __init__(self, capacity: int, lanes: int, horizon: int, discount: float) -> None:
        self.size = max(capacity // lanes, 2 * (FRAME_STACK + horizon))
        self.horizon, self.discount = horizon, discount
        self.counts = np.zeros(lanes, np.int64)  # steps ever added to each lane
        self.frames = np.zeros((lanes, self.size, *FRAME_SHAPE), np.uint8)
        self.actions = np.zeros((lanes, self.size), np.int64)
        self.rewards = np.zeros((lanes, self.size), np.float32)
        self.ends = np.zeros((lanes, self.size), bool)
        self.ages = np.zeros((lanes, self.size), np.int32)  # the step's time in its episode

    def add(self, lane: int, frame: np.ndarray, action: int, reward: float, end: bool) -> None:
        row = self.counts[lane] % self.size
        first = self.counts[lane] == 0 or self.ends[lane, row - 1]
        self.ages[lane, row] = 0 if first else self.ages[lane, row - 1] + 1
        self.frames[lane, row], self.actions[lane, row] = frame, action
        self.rewards[lane, row], self.ends[lane, row] = reward, end
        self.counts[lane] += 1

    def add_episode(self, episode: Episode) -> None:
        lane = int(self.counts.argmin())
        for step, frame in enumerate(episode.frames):
            last = step == len(episode) - 1
            self.add(lane, frame, episode.actions[step], episode.rewards[step], last)

    def ready(self) -> bool:
        return bool(self.counts.min() > self.horizon)

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        lanes = rng.integers(len(self.counts), size=count)
        added = self.counts[lanes]
        oldest = np.where(added > self.size, added - self.size + FRAME_STACK - 1, 0)
        return self.gather(lanes, rng.integers(oldest, added - self.horizon))

    def gather(self, lanes: np.ndarray, times: np.ndarray) -> Transitions:
        ahead = (times[:, None] + np.arange(self.horizon + 1)) % self.size
        going = np.cumprod(~self.ends[lanes[:, None], ahead[:, :-1]], axis=1)  # after each step
        weights = np.insert(going, 0, 1, axis=1) * self.discount ** np.arange(self.horizon + 1)
        rewards = (self.rewards[lanes[:, None], ahead[:, :-1]] * weights[:, :-1]).sum(axis=1)

        newest, back = ahead[:, [0, -1], None], np.arange(FRAME_STACK)[::-1]
        states = self.frames[lanes[:, None, None], (newest - back) % self.size]
        states[back > self.ages[lanes[:, None, None], newest]] = 0  # before the episode began
        return Transitions(
            states,
            self.actions[lanes, ahead[:, 0]],
            rewards.astype(np.float32),
            weights[:, -1].astype(np.float32),
        )
