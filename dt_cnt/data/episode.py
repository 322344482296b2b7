"""An episode, and the checks that every episode passes before it is written to a store."""

import math
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, cast

import numpy as np

from dt_cnt.data.atari.emulation import FRAME_SHAPE
from dt_cnt.data.atari.games import NUM_ACTIONS
from dt_cnt.data.spaces import Nest, Space, Spaces, leaves, mapped
from dt_cnt.errors import UserError

MAX_EPISODE_STEPS = 110_000  # the usual limit is 27,000 steps, or 108,000 without frame skip
REWARD = Space(kind="vector")


class _NotGiven(int):
    """The default of `terminated`. It is true, but `write_store` can tell that nobody set it."""

    def __repr__(self) -> str:
        return "True"


NOT_GIVEN = cast(bool, _NotGiven(True))


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode of T steps. Action t was chosen on observation t, and reward t followed it."""

    frames: Nest  # the observations (T, ...), or a dict of them. Atari: (T, 84, 84) uint8
    actions: np.ndarray  # (T,) indices (on Atari, into the minimal action set) or (T, A) floats
    rewards: Any = None  # (T,), or None for demonstrations without rewards
    terminated: bool = NOT_GIVEN  # False if the episode was truncated
    origin: float = math.nan  # the behaviour policy's checkpoint number or epsilon
    final: Nest = None  # the observation after the last action, if it is known
    propensities: Any = None  # (T,) the behaviour policy's probability of each action, if known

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


def append_final(episode: Episode) -> Episode:
    """Move the final observation, if there is one, to the end of the others, making T + 1."""
    if episode.final is None:
        return episode
    frames = mapped(lambda xs, last: np.concatenate([xs, [last]]), episode.frames, episode.final)
    return replace(episode, frames=frames, final=None)


def _split_final(episode: Episode) -> Episode:
    """If there are T + 1 observations for T actions, move the last one to `final`."""
    if any(len(steps) != len(episode) + 1 for _, steps in leaves(episode.frames)):
        return episode
    frames, final = (mapped(itemgetter(rows), episode.frames) for rows in (slice(-1), -1))
    return replace(episode, frames=frames, final=final)


def _checked_in_spaces(episode: Episode, spaces: Spaces, where: object) -> Episode:
    observations = spaces.observation.checked(episode.frames, f"The observations of {where}")
    actions = spaces.action.checked(episode.actions, f"The actions of {where}")
    if (rewards := episode.rewards) is not None:
        rewards = REWARD.checked(rewards, f"The rewards of {where}").astype("<f8")
    if (probs := episode.propensities) is not None:
        probs = REWARD.checked(probs, f"The propensities of {where}").astype("<f4")
    terminated, origin = bool(episode.terminated), episode.origin
    episode = _split_final(Episode(observations, actions, rewards, terminated, origin, None, probs))
    lengths = {f"observations{path}": len(steps) for path, steps in leaves(episode.frames)}
    others = {"actions": actions, "rewards": rewards, "propensities": probs}
    lengths |= {name: len(steps) for name, steps in others.items() if steps is not None}
    if set(lengths.values()) != {len(actions)} or not len(actions):
        raise UserError(f"{where} needs arrays of one length, at least 1, but has {lengths}.")
    check_length(len(actions), where)
    return episode


def checked(episode: Episode, game: str | Spaces, where: object) -> Episode:
    """Validate an episode against an Atari game or other spaces, and cast it to a store's types."""
    try:
        episode = append_final(episode)
    except (ValueError, LookupError, TypeError):
        raise UserError(f"The final observation of {where} is not like its others.") from None
    if isinstance(game, Spaces):
        return _checked_in_spaces(episode, game, where)
    if episode.rewards is None:
        raise UserError(f"{where} has no rewards, which Atari data needs.")
    frames, actions, rewards = map(np.asarray, (episode.frames, episode.actions, episode.rewards))
    if not (frames.size and actions.size):
        raise UserError(f"{where} has an episode without steps.")
    if frames.shape[1:] != FRAME_SHAPE or frames.dtype != np.uint8:
        raise UserError(
            f"{where} has frames of shape {frames.shape} and type {frames.dtype}; "
            "they must be (steps, 84, 84) and uint8."
        )
    actions, rewards = (x[:, 0] if x.shape[1:] == (1,) else x for x in (actions, rewards))
    if actions.shape != rewards.shape or actions.shape not in ((len(frames),), (len(frames) - 1,)):
        raise UserError(
            f"{where} has {len(frames)} frames, but actions of shape {actions.shape} and rewards "
            f"of shape {rewards.shape}. Each step needs one of each."
        )
    check_length(len(actions), where)
    check_steps(actions, rewards, game, where)
    typed = replace(
        episode,
        frames=np.ascontiguousarray(frames),
        actions=actions.astype("<i4"),
        rewards=rewards.astype("<f4") + np.float32(0),  # -0.0 would change the fingerprint
        terminated=bool(episode.terminated),
    )
    return _split_final(typed)
