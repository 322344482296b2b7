"""The Arcade Learning Environment, run as Dopamine ran it for DQN replay."""

from typing import Any

import gymnasium
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from dt_cnt.data.atari.emulation import FRAME_SHAPE, Emulation
from dt_cnt.data.atari.frames import resize_screen
from dt_cnt.data.atari.games import NUM_ACTIONS, rom_id
from dt_cnt.errors import UserError

FRAME_SKIP = 4


class AtariEnv(gymnasium.Env[np.ndarray, Any]):
    """A Gymnasium environment with single 84x84 grey frames and raw rewards."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}

    def __init__(self, game: str, protocol: Emulation) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.game, self.protocol = game, protocol
        self.render_mode = "rgb_array"
        self.ale = ALEInterface()
        self.ale.setFloat("repeat_action_probability", protocol.sticky)
        self.action_set: list[Action] = []  # empty until the first reset loads the ROM
        self.action_space = gymnasium.spaces.Discrete(NUM_ACTIONS[game])
        self.observation_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self._steps = 0

    def _load_rom(self) -> None:
        # ALE reads its seed only when it loads a ROM.
        self.ale.setInt("random_seed", int(self.np_random.integers(1, 2**31)))
        self.ale.loadROM(str(roms.get_rom_path(rom_id(self.game))))
        self.action_set = self.ale.getMinimalActionSet()
        self._screens = np.zeros((2, *self.ale.getScreenDims()), np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or not self.action_set:
            self._load_rom()
        self.ale.reset_game()
        for _ in range(self.np_random.integers(self.protocol.noop_max + 1)):
            self.ale.act(Action.NOOP)
        self._steps = 0
        return self.still_frame(), {"lives": self.ale.lives()}

    def still_frame(self) -> np.ndarray:
        """Return the current screen as a frame, without max-pooling, as after a reset."""
        self._screens[0] = 0
        self.ale.getScreenGrayscale(self._screens[1])
        return self._frame()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self.action_set:
            raise UserError("Call reset() before step().")
        if not 0 <= action <= (last := len(self.action_set) - 1):
            raise UserError(f"{self.game} has actions 0 to {last}, not {action}.")
        frame, reward, terminated = self.advance([action] * FRAME_SKIP)
        self._steps += 1
        truncated = not terminated and self._steps >= self.protocol.max_steps
        return frame, reward, terminated, truncated, {"lives": self.ale.lives()}

    def advance(self, actions: list[int]) -> tuple[np.ndarray, float, bool]:
        """Run one step, given an action per emulator frame. Return (frame, reward, terminated)."""
        reward = 0.0
        for i, action in enumerate(actions):
            reward += self.ale.act(self.action_set[action])
            if self.ale.game_over(with_truncation=False):
                return self._frame(), reward, True
            if i >= FRAME_SKIP - 2:  # keep the last two screens, to max-pool away flicker
                self.ale.getScreenGrayscale(self._screens[i - FRAME_SKIP + 2])
        return self._frame(), reward, False

    def _frame(self) -> np.ndarray:
        screen = np.maximum(*self._screens) if self.protocol.max_pool else self._screens[1]
        return resize_screen(screen)

    def render(self) -> Any:
        return self.ale.getScreenRGB()


class ReseedableEnv(AtariEnv):
    """An AtariEnv that draws the sticky actions itself, so that it is cheap to reseed.

    ALE accepts a new seed only by loading the ROM again, which takes as long as 300 steps.
    """

    def __init__(self, game: str, protocol: Emulation) -> None:
        super().__init__(game, protocol)
        self.ale.setFloat("repeat_action_probability", 0.0)
        super().reset(seed=0)
        self._loaded, self._held = self.ale.cloneState(include_rng=True), 0

    def _load_rom(self) -> None:
        if self.action_set:
            self.ale.restoreState(self._loaded)
            self._held = 0
        else:
            super()._load_rom()

    def advance(self, actions: list[int]) -> tuple[np.ndarray, float, bool]:
        taken = []
        for action, draw in zip(actions, self.np_random.random(len(actions)), strict=True):
            self._held = self._held if draw < self.protocol.sticky else action
            taken.append(self._held)
        return super().advance(taken)
