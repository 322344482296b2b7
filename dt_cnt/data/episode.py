"""An episode, and the checks that every one passes on its way into a store."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dt_cnt.data.atari.emulation import FRAME_SHAPE
from dt_cnt.data.atari.games import NUM_ACTIONS
from dt_cnt.data.spaces import Nest, Space, Spaces, leaves
from dt_cnt.errors import UserError

MAX_EPISODE_STEPS = 110_000  # the usual limit is 27,000 steps, or 108,000 without frame skip


@dataclass(frozen=True, eq=False)
class Episode:
    """One whole game of T steps. Action t was chosen on frame t, and reward t followed it."""

    frames: Nest  # Atari: (T, 84, 84) uint8, unstacked. Else the observations (T, ...), or a dict
    actions: np.ndarray  # (T,) indices, on Atari into the minimal action set; or (T, A) floats
    rewards: np.ndarray  # (T,)
    terminated: bool = True  # False if the game was cut at a step limit
    origin: float = math.nan  # the checkpoint or epsilon that it came from

    @property
    def observations(self) -> Nest:
        return self.frames

    def __len__(self) -> int:
        return len(self.actions)


def check_length(steps: int, where: object) -> None:
    if steps > MAX_EPISODE_STEPS:
        raise UserError(
            f"{where} has an episode of {steps:,} steps; the limit is {MAX_EPISODE_STEPS:,}."
        )


def check_steps(actions: np.ndarray, rewards: np.ndarray, game: str, where: object) -> None:
    if actions.dtype.kind not in "iuf" or not np.array_equal(actions, np.round(actions)):
        raise UserError(f"{where} has actions that are not whole numbers.")
    outside = actions[(actions < 0) | (actions >= NUM_ACTIONS[game])]
    if len(outside):
        raise UserError(
            f"{where} has action {outside[0]}, but {game} has actions 0 to "
            f"{NUM_ACTIONS[game] - 1}. Is it another game's data, or the full action set?"
        )
    if rewards.dtype.kind not in "iuf" or not (np.abs(rewards) < 1e30).all():
        raise UserError(f"{where} has rewards that are not finite numbers.")


def _checked_in(episode: Episode, spaces: Spaces, where: object) -> Episode:
    seen = spaces.observation.checked(episode.frames, f"The observations of {where}")
    actions = spaces.action.checked(episode.actions, f"The actions of {where}")
    rewards = Space(kind="vector").checked(episode.rewards, f"The rewards of {where}")
    lengths = {f"observations{path}": len(steps) for path, steps in leaves(seen)}
    lengths |= {"actions": len(actions), "rewards": len(rewards)}
    if set(lengths.values()) != {len(actions)} or not len(actions):
        raise UserError(
            f"{where} needs one of each a step, and a step at least, but has {lengths}."
        )
    check_length(len(actions), where)
    return Episode(seen, actions, rewards.astype("<f8"), bool(episode.terminated), episode.origin)


def checked(episode: Episode, game: str | Spaces, where: object) -> Episode:
    """Return the episode with the store's types, or refuse it. Outside Atari, no value changes."""
    if isinstance(game, Spaces):
        return _checked_in(episode, game, where)
    frames, actions, rewards = map(np.asarray, (episode.frames, episode.actions, episode.rewards))
    if not frames.size:
        raise UserError(f"{where} has an episode without steps.")
    if frames.shape[1:] != FRAME_SHAPE or frames.dtype != np.uint8:
        raise UserError(
            f"{where} has frames of shape {frames.shape} and type {frames.dtype}; "
            "they must be (steps, 84, 84) and uint8."
        )
    if not actions.shape == rewards.shape == frames.shape[:1]:
        raise UserError(
            f"{where} has {len(frames)} frames, but actions of shape {actions.shape} and rewards "
            f"of shape {rewards.shape}. Each step needs one of each."
        )
    check_length(len(frames), where)
    check_steps(actions, rewards, game, where)
    return replace(
        episode,
        frames=np.ascontiguousarray(frames),
        actions=actions.astype("<i4"),
        rewards=rewards.astype("<f4") + np.float32(0),  # -0.0 would change the fingerprint
        terminated=bool(episode.terminated),
    )
