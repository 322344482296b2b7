"""Replaying a recorded episode in the emulator.

The data does not say when an action stuck. At each step, the action held before may have lasted
for the first 0 to 4 emulator frames, so replaying is a depth-first search over those cases.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from ale_py import Action, ALEState

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.episode import Episode
from dt_cnt.envs.atari.emulator import FRAME_SKIP, AtariEnv

PATIENCE = 3000  # tries without getting further, before the search gives up
TRIES_PER_STEP = 50  # and on average, over an episode
RESETS = 6  # some games start differently when the console has been played before
UNKNOWN = -1  # stands for an action that the data does not give, so that every action is tried
_PADDLES = slice(0, 8)  # the bytes of a serialised state with the paddles, which are not in RAM

Fault = Literal["first frame", "frame", "reward", "end"]
# Of several faults at one step, the one that passed the most checks is reported.
_DEPTH: dict[Fault, int] = {"first frame": 0, "frame": 1, "end": 2, "reward": 3}


@dataclass
class ReplayResult:
    steps: int = 0  # how many steps were reproduced, from the episode's start
    tries: int = 0
    fault: Fault | None = None  # what differs at the next step
    certain: bool = True  # False if the search gave up before it had tried every case
    detail: str = ""
    stuck_frames: int = 0  # emulator frames in which the replay had to repeat the previous action

    def note(self, step: int, fault: Fault, detail: str) -> None:
        if step == self.steps and (self.fault is None or _DEPTH[fault] > _DEPTH[self.fault]):
            self.fault, self.detail = fault, detail


class Replayer:
    def __init__(self, game: str, protocol: Emulation, rewards_clipped: bool) -> None:
        self.clipped, self.sticky = rewards_clipped, protocol.sticky > 0
        self.env = AtariEnv(game, protocol.model_copy(update={"sticky": 0.0, "noop_max": 0}))
        self.starts: dict[bytes, tuple[np.ndarray, ALEState]] = {}
        self._just_reset: list[ALEState] = []
        for reset in range(RESETS):
            frame = self.env.reset(seed=None if reset else 0)[0]
            for noops in range(min(protocol.noop_max, 100) + 1):
                state = self.env.ale.cloneState()
                if noops == 0:
                    self._just_reset.append(state)
                self.starts.setdefault(self._key(state), (frame, state))
                self.env.ale.act(Action.NOOP)
                frame = self.env.still_frame()

    def _key(self, state: ALEState) -> bytes:
        return bytes(self.env.ale.getRAM().tobytes() + state.serialize()[_PADDLES])

    def _restore(self, state: ALEState) -> None:
        # Qbert's reset ends in the middle of a screen, which a cloned state does not record.
        if any(state is start for start in self._just_reset):
            self.env.ale.reset_game()
        self.env.ale.restoreState(state)

    def _cases(self, action: int, held: int | None) -> Iterator[list[int]]:
        """Yield each way that a step may have run, as one action per frame, likeliest first."""
        if action == UNKNOWN:
            for each in range(len(self.env.action_set)):
                yield from self._cases(each, held)
            return
        yield [action] * FRAME_SKIP
        if self.sticky:
            # At the first step, any action may be held over from the episode before.
            for old in range(len(self.env.action_set)) if held is None else [held]:
                for lag in range(1, FRAME_SKIP + 1) if old != action else ():
                    yield [old] * lag + [action] * (FRAME_SKIP - lag)

    def _fault(self, episode: Episode, step: int, case: list[int]) -> tuple[Fault, str] | None:
        frame, reward, terminated = self.env.advance(case)
        last = step == len(episode) - 1
        if terminated and not last:
            return "frame", "the game is over in the emulator, but the episode goes on"
        if not last and not np.array_equal(frame, episode.frames[step + 1]):
            return "frame", "the action does not lead to the next frame"
        if last and episode.terminated and not terminated:
            return "end", "the episode is marked as finished, but the game goes on"
        expected = max(-1, min(reward, 1)) if self.clipped else reward
        if expected != episode.rewards[step]:
            return "reward", f"the reward is {episode.rewards[step]:g}, the emulator's {expected:g}"
        return None

    def distance_from_start(self, frame: np.ndarray) -> float:
        """Return the share of pixels that differ clearly from the game's opening screen."""
        gaps = (np.abs(frame.astype(int) - start) for start, _ in self.starts.values())
        return float(min((gap > 16).mean() for gap in gaps))

    def replay(self, episode: Episode, max_steps: int) -> ReplayResult:
        goal, result, progress_at = min(len(episode), max_steps), ReplayResult(), 0
        path = [  # the search's stack: (step, stuck frames, emulator state, cases still to try)
            (0, 0, state, self._cases(int(episode.actions[0]), None))
            for frame, state in reversed(self.starts.values())
            if np.array_equal(frame, episode.frames[0])
        ]
        result.note(0, "first frame", "the first frame is not the game's opening screen")
        seen: set[tuple[int, int, bytes]] = set()
        while path:
            step, stuck, state, cases = path[-1]
            if (case := next(cases, None)) is None:
                path.pop()
                continue
            result.tries += 1
            if result.tries > min(progress_at, TRIES_PER_STEP * result.steps) + PATIENCE:
                result.certain = False
                break
            self._restore(state)
            if fault := self._fault(episode, step, case):
                result.note(step, *fault)
                continue
            stuck += FRAME_SKIP - case.count(int(episode.actions[step]))
            if step == result.steps:
                result = ReplayResult(step + 1, result.tries, stuck_frames=stuck)
                progress_at = result.tries
            if step + 1 == goal:
                break
            after = self.env.ale.cloneState()
            if (key := (step, case[-1], self._key(after))) not in seen:
                seen.add(key)
                following = self._cases(int(episode.actions[step + 1]), case[-1])
                path.append((step + 1, stuck, after, following))
        return result
