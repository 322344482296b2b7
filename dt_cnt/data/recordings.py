"""A store from the user's own arrays."""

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
from dt_cnt.data.ends import ran_out
from dt_cnt.data.environment import Environment, bare
from dt_cnt.data.episode import UNSAID, Episode
from dt_cnt.data.formats.steps import source_of
from dt_cnt.data.provenance import GymProvenance, Provenance
from dt_cnt.data.source import Request, parse_columns
from dt_cnt.data.spaces import Nest, Space, Spaces, mapped, telling
from dt_cnt.data.store import Store
from dt_cnt.data.writer import save_episodes
from dt_cnt.errors import UserError
from dt_cnt.progress import say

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


def _task_of(env: Any) -> tuple[Environment | None, Spaces | None]:
    if hasattr(env, "observation_space"):
        spaces = Spaces.of_gymnasium(env.observation_space, env.action_space, "env")
        return Environment.of_spec(vars(env.spec)) if env.spec else None, spaces
    if not isinstance(env, str | None):
        raise UserError(f"env is a Gymnasium environment or its id, not {type(env).__name__}.")
    return None if env is None else build(Environment, {"id": env}), None


def _with_gaps(space: Space, episodes: list[Nest]) -> Space:
    """Mark the parts of the observation in which some value is missing."""
    if space.kind == "dict":
        parts = {k: _with_gaps(part, [e[k] for e in episodes]) for k, part in space.parts.items()}
        return space.model_copy(update={"parts": parts})
    return space.model_copy(update={"gaps": any(np.isnan(steps).any() for steps in episodes)})


def _of_own_task(env: Any, episodes: list[Episode]) -> GymProvenance:
    named, spaces = _task_of(env)
    if spaces is None:
        try:
            seen = mapped(telling, *(episode.frames for episode in episodes))
            spaces = Spaces.of_arrays(seen, telling(*(e.actions for e in episodes)), "the episodes")
            if env is None:
                observation = _with_gaps(spaces.observation, [e.frames for e in episodes])
                spaces = spaces.model_copy(update={"observation": observation})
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


def _write_table(path: Path, table: Any, env: Any, columns: Mapping[str, Any]) -> Store:
    import pyarrow

    from dt_cnt.data.formats.tables import recording_of

    roles = parse_columns(columns)
    named, spaces = _task_of(env)
    if named and not spaces:
        raise UserError(
            "With a table, env= is the environment itself, whose spaces shape the steps."
        )
    try:
        found = recording_of(pyarrow.table(table), "the table")
    except pyarrow.ArrowException as error:
        cause = "; ".join(map(str, error.args))
        raise UserError(f"A column holds mixed types, so drop or convert it: {cause}.") from None
    source = source_of(
        "table", path, lambda: nullcontext(found), Request(env=named, spaces=spaces, columns=roles)
    )
    for notice in source.provenance.reading():
        say(notice)
    episodes = (episode for entry in source.shards[0].entries() for episode in entry.load())
    origin = OWN | {"from": "table"}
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
    """Write your own recordings as a store, whose source is `other`.

    Each episode is an `Episode`, or a dict or tuple of its fields. Or `episodes` is a pandas,
    Polars or Arrow table, whose `columns` are named by role, as --columns does.

    On Atari, give the `game`; the other keywords say how the emulator ran, so that play and
    `verify` can run it the same way. For any other task, `env` is the environment or its id, or is
    left out, and so may the rewards be.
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
    made = map(_as_episode, episodes)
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
