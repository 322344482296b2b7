"""Which data a run trains on, and which environment goes with it."""

from pathlib import Path
from typing import Any

from dt_cnt.data.gym.discover import is_store, locate, open_source
from dt_cnt.data.importer import Import
from dt_cnt.data.provenance import Environment, GymProvenance
from dt_cnt.data.source import Request
from dt_cnt.data.spaces import Spaces
from dt_cnt.data.store import MAX_STEPS, Store, open_store
from dt_cnt.errors import UserError
from dt_cnt.progress import say

BUILTIN = "builtin"


def named_env(given: str) -> str | None:
    """Return the id of the environment that the data names. Nothing is imported."""
    path = locate(given)
    env = open_source(path).provenance.env if path.is_dir() or is_store(path) else None
    return env.id if env else None


def importer(given: str, env: str | None, transitions: int | None, seed: int) -> Import:
    """`env` is the user's own word, so it may import a module."""

    path, spaces, where = locate(given), None, None
    if env and not (path.is_dir() or is_store(path)):  # these files do not describe themselves
        from dt_cnt.envs.gym.make import described, make, spaces_of

        with make(where := described(env, None), True) as made:
            spaces = spaces_of(made)
    source = open_source(path, spaces, where)
    return Import(source, Request(), str(path), transitions or MAX_STEPS, seed)


def prepare(given: str, env: str | None, transitions: int | None, seed: int) -> Store:
    if given == BUILTIN:
        from dt_cnt.envs.gym import builtin

        if (path := builtin.builtin_path(str(env), transitions, seed)).exists():
            return open_store(path)
        say(f"Recording scripted play, once, to {path}.")
        return builtin.record_builtin(path, str(env), transitions, seed)
    job = importer(given, env, transitions, seed)
    if job.source.format == "store" and job.transitions >= len(
        (store := open_store(Path(job.where))).actions
    ):
        return store
    return job.cached()


def environment(store: Store, env: str | None, may_import: bool, plays: bool) -> dict[str, Any]:
    """Return the card's account of it, once the data's spaces have been checked against it."""
    about: GymProvenance = store.provenance
    where: Environment | None = about.env
    spaces: Spaces = about.spaces
    if env is None and plays:
        raise UserError(f"{store.path} names no environment. Pass --env, or --eval-episodes 0.")
    # Training alone, on data that says what its spaces are, needs no environment.
    if env and (plays or not where or where.id != env or not spaces.declared):
        from dt_cnt.envs.gym.make import described, make, require_spaces

        if ":" in env and not may_import:
            raise UserError(f"A file never causes an import. Pass --env {env} yourself.")
        with make(where := described(env, about.env, spaces.declared), may_import) as made:
            spaces = require_spaces(made, spaces, store.path)
    recorded = (
        about.env and where and about.env.id.rpartition(":")[2] == where.id.rpartition(":")[2]
    )
    if about.env and where and not recorded:
        say(f"The data is of {about.env.id}, and play will be in {where.id}.")
    references = about.references if recorded else None
    return {"task": "gym", "env": where, "env_spaces": spaces, "references": references}
