"""A store from the user's own arrays."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.config import build
from dt_cnt.data.atari.emulation import FRAME_SHAPE, Emulation
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.data.ends import ran_out
from dt_cnt.data.environment import Environment, bare
from dt_cnt.data.episode import UNSAID, Episode
from dt_cnt.data.provenance import GymProvenance, Provenance
from dt_cnt.data.spaces import Spaces, mapped, telling
from dt_cnt.data.store import Store
from dt_cnt.data.writer import save_episodes
from dt_cnt.errors import UserError

OWN = {"format": "write_store"}


def _as_episode(given: object) -> Episode:
    try:
        if isinstance(given, Mapping):
            given = Episode(**{"frames" if k == "observations" else k: v for k, v in given.items()})
        elif isinstance(given, tuple | list):
            given = Episode(*given)
        if isinstance(given, Episode):
            len(given)
            flags = np.ravel(given.terminated)  # one for the episode, or one for each step
            return given if given.terminated is UNSAID else replace(given, terminated=flags[-1])
    except (TypeError, IndexError) as error:
        raise UserError(
            f"An episode has frames, actions, rewards and optionally terminated: {error}."
        ) from None
    raise UserError(f"An episode is an Episode, a dict or a tuple, not {type(given).__name__}.")


def _of_own_task(env: Any, episodes: list[Episode]) -> GymProvenance:
    named = build(Environment, {"id": env}) if isinstance(env, str) else None
    if hasattr(env, "observation_space"):
        spaces = Spaces.of_gymnasium(env.observation_space, env.action_space, "env")
        named = Environment.of_spec(vars(env.spec)) if env.spec else None
    elif env is not None and not named:
        raise UserError(f"env is a Gymnasium environment or its id, not {type(env).__name__}.")
    else:
        try:
            seen = mapped(telling, *(episode.frames for episode in episodes))
            spaces = Spaces.of_arrays(seen, telling(*(e.actions for e in episodes)), "the episodes")
        except (KeyError, IndexError, TypeError):
            raise UserError("The episodes do not all have the same kind of observation.") from None
        if spaces.observation.shape == FRAME_SHAPE and env is None:
            raise UserError("For Atari's frames, pass game=. For another task's, pass env=.")
    rewarded = episodes[0].rewards is not None
    return GymProvenance(source="other", spaces=spaces, env=named, origin=OWN, has_rewards=rewarded)


def _with_ends(episodes: list[Episode], about: GymProvenance) -> list[Episode]:
    """Settle why each episode ended, where its writer did not say."""
    env = about.env
    if env and not about.spaces.declared:  # an id alone, whose step limit Gymnasium may know
        from gymnasium import registry

        env = env.model_copy(
            update={"max_steps": getattr(registry.get(bare(env.id)), "max_episode_steps", None)}
        )
    cut = ran_out(np.array(list(map(len, episodes))), env)
    return [
        replace(episode, terminated=not out) if episode.terminated is UNSAID else episode
        for episode, out in zip(episodes, cut, strict=True)
    ]


def write_store(
    path: str | Path,
    episodes: Iterable[Episode | Mapping[str, Any] | tuple[Any, ...]],
    *,
    game: str | None = None,
    env: Any = None,
    rewards_clipped: bool = False,
    sticky: float = 0.25,
    noop_max: int = 0,
    max_pool: bool = True,
    overwrite: bool = False,
) -> Store:
    """Write your own recordings as a store, whose source is `other`.

    Each episode is an `Episode`, or a dict or tuple of its fields. On Atari, give the `game`; the
    other keywords say how the emulator ran, so that play and `verify` can run it the same way. For
    any other task, `env` is the environment or its id, or is left out, and so may the rewards be.
    """
    path, made = Path(path).expanduser(), map(_as_episode, episodes)
    if path.is_file() and path.stat().st_size and not overwrite:
        raise UserError(f"{path} exists. Choose another path, or pass overwrite=True.")
    if game is None:
        # A generator may fill the same arrays again.
        listed = list(made if isinstance(episodes, Sequence) else map(copy.deepcopy, made))
        if not listed:
            raise UserError(f"There is no whole episode to write to {path}.")
        about = _of_own_task(env, listed)
        return save_episodes(path, _with_ends(listed, about), about)
    if env is not None:
        raise UserError("Pass game= for Atari or env= for another task, not both.")
    provenance = Provenance(
        game=canonical_game(game),
        source="other",
        rewards_clipped=rewards_clipped,
        protocol=build(Emulation, {"sticky": sticky, "noop_max": noop_max, "max_pool": max_pool}),
        origin=OWN,
    )
    return save_episodes(path, made, provenance)
