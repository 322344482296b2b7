"""`write_store`: making a store from the user's own arrays, or from a table in memory."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.config import build
from dt_cnt.data.atari.emulation import FRAME_SHAPE, Emulation
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.data.ends import hit_time_limit
from dt_cnt.data.environment import Environment, without_module
from dt_cnt.data.episode import NOT_GIVEN, Episode
from dt_cnt.data.formats.steps import source_of
from dt_cnt.data.provenance import AtariProvenance, GymProvenance
from dt_cnt.data.source import ReadOptions, parse_columns
from dt_cnt.data.spaces import Nest, Space, Spaces, mapped, space_sample
from dt_cnt.data.store import Store
from dt_cnt.data.writer import save_episodes
from dt_cnt.errors import UserError
from dt_cnt.progress import say

ORIGIN = {"format": "write_store"}


def _as_episode(given: object) -> Episode:
    try:
        if isinstance(given, Mapping):
            given = Episode(**{"frames" if k == "observations" else k: v for k, v in given.items()})
        elif isinstance(given, tuple | list):
            given = Episode(*given)
        if isinstance(given, Episode):
            len(given)
            flags = np.ravel(given.terminated)  # one for the episode, or one for each step
            return given if given.terminated is NOT_GIVEN else replace(given, terminated=flags[-1])
    except (TypeError, IndexError) as error:
        raise UserError(
            f"An episode has frames, actions, rewards and optionally terminated: {error}."
        ) from None
    raise UserError(f"An episode is an Episode, a dict or a tuple, not {type(given).__name__}.")


def _describe_env(env: Any) -> tuple[Environment | None, Spaces | None]:
    if hasattr(env, "observation_space"):
        spaces = Spaces.of_gymnasium(env.observation_space, env.action_space, "env")
        return Environment.of_spec(vars(env.spec)) if env.spec else None, spaces
    if not isinstance(env, str | None):
        raise UserError(f"env is a Gymnasium environment or its id, not {type(env).__name__}.")
    return None if env is None else build(Environment, {"id": env}), None


def _with_gaps(space: Space, episodes: list[Nest]) -> Space:
    """Set `gaps` on each entry of the observation that has a missing value in some episode."""
    if space.kind == "dict":
        parts = {k: _with_gaps(part, [e[k] for e in episodes]) for k, part in space.parts.items()}
        return space.model_copy(update={"parts": parts})
    return space.model_copy(update={"gaps": any(np.isnan(steps).any() for steps in episodes)})


def _gym_provenance(env: Any, episodes: list[Episode]) -> GymProvenance:
    environment, spaces = _describe_env(env)
    if spaces is None:
        try:
            observations = mapped(space_sample, *(episode.frames for episode in episodes))
            actions = space_sample(*(episode.actions for episode in episodes))
            observation = Space.of_steps(observations, "The observations of the episodes", False)
            action = Space.of_steps(actions, "The actions of the episodes", True)
            if env is None:
                observation = _with_gaps(observation, [episode.frames for episode in episodes])
            spaces = Spaces(observation=observation, action=action, declared=False)
        except (KeyError, IndexError, TypeError):
            raise UserError("The episodes do not all have the same kind of observation.") from None
        if spaces.observation.shape == FRAME_SHAPE and env is None:
            raise UserError("For Atari's frames, pass game=. For another task's, pass env=.")
    has_rewards = episodes[0].rewards is not None
    return GymProvenance(
        source="other", spaces=spaces, env=environment, origin=ORIGIN, has_rewards=has_rewards
    )


def _with_ends(episodes: list[Episode], provenance: GymProvenance) -> list[Episode]:
    """Infer `terminated` for the episodes in which the user did not set it."""
    env = provenance.env
    if env and not provenance.spaces.declared:  # only an id, whose step limit Gymnasium may know
        from gymnasium import registry

        spec = registry.get(without_module(env.id))
        env = env.model_copy(update={"max_steps": spec.max_episode_steps if spec else None})
    timeouts = hit_time_limit(np.array(list(map(len, episodes))), env)
    return [
        replace(episode, terminated=not timeout) if episode.terminated is NOT_GIVEN else episode
        for episode, timeout in zip(episodes, timeouts, strict=True)
    ]


def _write_table(path: Path, table: Any, env: Any, columns: Mapping[str, Any]) -> Store:
    import pyarrow

    from dt_cnt.data.formats.tables import recording_of

    environment, spaces = _describe_env(env)
    request = ReadOptions(env=environment, spaces=spaces, columns=parse_columns(columns))
    if environment and not spaces:
        raise UserError("With a table, env= must be the environment itself, and not its id.")
    try:
        recording = recording_of(pyarrow.table(table), "the table")
    except pyarrow.ArrowException as error:
        cause = "; ".join(map(str, error.args))
        raise UserError(f"A column holds mixed types, so drop or convert it: {cause}.") from None
    source = source_of("table", path, lambda: nullcontext(recording), request)
    for notice in source.provenance.reading():
        say(notice)
    episodes = (episode for entry in source.shards[0].entries() for episode in entry.load())
    origin = ORIGIN | {"from": "table"}
    return save_episodes(path, episodes, source.provenance.model_copy(update={"origin": origin}))


def write_store(
    path: str | Path,
    episodes: Any,
    *,
    game: str | None = None,
    env: Any = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    rewards_clipped: bool = False,
    sticky: float = 0.25,
    noop_max: int = 0,
    max_pool: bool = True,
    overwrite: bool = False,
) -> Store:
    """Write your own recordings as a store (dt-cnt's HDF5 file of episodes), and return it.

    Each episode is an `Episode`, or a dict or tuple of its fields. `episodes` may instead be a
    pandas, Polars or Arrow table, and then `columns` assigns roles to columns, as --columns does.

    For Atari, pass `game`. The keywords from `rewards_clipped` to `max_pool` say how the emulator
    ran, so that rollouts and `verify` run it in the same way. For any other task, `env` is the
    environment or its id. Outside Atari, both `env` and the rewards are optional.
    """
    path = Path(path).expanduser()
    if path.is_file() and path.stat().st_size and not overwrite:
        raise UserError(f"{path} exists. Choose another path, or pass overwrite=True.")
    if hasattr(episodes, "collect_schema") and hasattr(episodes, "collect"):  # a Polars LazyFrame
        episodes = episodes.collect()
    if hasattr(episodes, "__arrow_c_stream__") and game is None:
        return _write_table(path, episodes, env, columns or {})
    if columns:
        raise UserError("columns= is for a pandas, Polars or Arrow table, outside Atari.")
    converted = map(_as_episode, episodes)
    if game is None:
        # Copy each episode, since a generator may reuse its arrays.
        listed = [x if isinstance(episodes, Sequence) else copy.deepcopy(x) for x in converted]
        if not listed:
            raise UserError(f"There is no whole episode to write to {path}.")
        metadata = _gym_provenance(env, listed)
        return save_episodes(path, _with_ends(listed, metadata), metadata)
    if env is not None:
        raise UserError("Pass game= for Atari or env= for another task, not both.")
    provenance = AtariProvenance(
        game=canonical_game(game),
        source="other",
        rewards_clipped=rewards_clipped,
        protocol=build(Emulation, {"sticky": sticky, "noop_max": noop_max, "max_pool": max_pool}),
        origin=ORIGIN,
    )
    return save_episodes(path, converted, provenance)
