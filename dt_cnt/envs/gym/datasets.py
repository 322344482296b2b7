"""Which data a run trains on, and which environment goes with it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dt_cnt.data.discover import WITH_COLUMNS, locate, open_source, opener
from dt_cnt.data.environment import Environment, bare
from dt_cnt.data.formats.roles import has_rewards
from dt_cnt.data.importer import Import
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.source import Found, NamedColumns, Request, parse_columns
from dt_cnt.data.spaces import Spaces, leaves
from dt_cnt.data.store import Store, open_store
from dt_cnt.envs.spec import GymEnvSpec
from dt_cnt.errors import UserError
from dt_cnt.progress import say

BUILTIN = "builtin"
GYM = Request(task="gym")


class Asked(NamedTuple):
    """What the user said of the environment, and of the data's columns."""

    env: str | None = None  # their own word, so it may import a module
    arguments: Mapping[str, Any] = {}
    columns: NamedColumns = ()


def _request(asked: Asked) -> Request:
    return replace(GYM, columns=parse_columns(asked.columns))


class Preview(NamedTuple):
    env: str | None  # that the data names
    has_rewards: bool
    is_table: bool  # or a store that was made of one


def preview(found: Found, columns: Sequence[str]) -> Preview:
    request = _request(Asked(columns=columns))
    if found.format in WITH_COLUMNS:
        with opener(found, request)() as recording:
            rewarded = has_rewards(recording, dict(request.columns))
        if rewarded or not recording.tabular:  # of another table, the reader may ask which it is
            return Preview(None, rewarded, found.format == "table")
    about = open_source(found, request).provenance
    table = "table" in (found.format, about.origin.get("format"), about.origin.get("from"))
    return Preview(about.env.id if about.env else None, about.has_rewards, table)


def _in_task(about: GymProvenance, asked: Asked, where: object) -> tuple[Environment, Spaces]:
    """Return the task to play and its spaces, once the data's have been checked against them."""
    from dt_cnt.envs.gym.make import described, make, require_spaces

    env = described(asked.env, about.env, asked.arguments, about.spaces.declared)
    with make(env, asked.env is not None) as made:
        return env, require_spaces(made, about.spaces, where, about.env)


def _references(about: GymProvenance, env: Environment | None) -> tuple[float, float] | None:
    if env and env.id.startswith("dt_cnt/"):
        from dt_cnt.envs.gym.make import own_references

        return own_references(env)
    return about.references if env and env.same_task(about.env) else None


def importer(given: str | Path, asked: Asked, transitions: int | None, seed: int) -> Import:
    request = _request(asked)
    if asked.env and locate(given, GYM).format in WITH_COLUMNS:
        from dt_cnt.envs.gym.make import described, make, spaces_of

        with make(env := described(asked.env, None, asked.arguments), True) as made:
            request = replace(request, env=env, spaces=spaces_of(made))
    return Import.of(given, request, transitions, seed)


def labelled(job: Import, asked: Asked) -> Import:
    """Have the store name the task that the user has named, in place of the data's own."""
    if job.request.env or not (asked.env or asked.arguments):
        return job
    about = job.source.provenance
    env, spaces = _in_task(about, asked, job.where)
    changes = {"env": env, "spaces": spaces, "references": _references(about, env)}
    return replace(job, source=replace(job.source, provenance=about.model_copy(update=changes)))


def prepare(given: str, asked: Asked, transitions: int | None, seed: int) -> Store:
    if given == BUILTIN:
        from dt_cnt.envs.gym import builtin

        if (path := builtin.builtin_path(str(asked.env), transitions, seed)).exists():
            return open_store(path)
        say(f"Recording scripted play, once, to {path}.")
        return builtin.record_builtin(path, str(asked.env), transitions, seed)
    job = importer(given, asked, transitions, seed)
    if job.source.format == "store" and job.transitions >= len(
        (store := open_store(Path(job.where))).actions
    ):
        return store
    return job.cached()


def environment(store: Store, asked: Asked, plays: bool) -> GymEnvSpec:
    about: GymProvenance = store.provenance
    env, spaces = about.env, about.spaces
    if not (asked.env or env) and asked.arguments:
        raise UserError(f"{store.path} names no environment, so --env-args needs --env.")
    # Training alone needs no environment, unless that has something to add to the data.
    whole = env and all(wrapper.options is not None for wrapper in env.wrappers)
    other = asked.arguments or (asked.env and not (whole and env and asked.env == env.id))
    only_named = env and not spaces.declared and (asked.env or ":" not in env.id)
    if (plays and env) or other or only_named:
        from dt_cnt.envs.gym.make import unmet

        env, spaces = _in_task(about, asked, store.path)
        if about.env and about.spaces.declared and not env.same_task(about.env):
            how = "with other options" if bare(env.id) == bare(about.env.id) else f"in {env.id}"
            say(f"The data is of {about.env.id}, and play will be {how}.")
        for need in unmet(env):
            say(f"The data was recorded with {need}.")
    return GymEnvSpec(env=env, spaces=spaces, references=_references(about, env))


def labels(store: Store) -> dict[str, Any]:
    """Return what changes a result beside the steps that the store's fingerprint covers."""
    about: GymProvenance = store.provenance
    env = about.env and about.env.model_dump(exclude={"entry_point", "requirements"})
    said = repr((env, about.spaces.model_dump(exclude_defaults=True), about.references))
    finals = hashlib.sha256(store.has_final.tobytes())
    for _, part in leaves(store.finals) if store.has_final.any() else ():
        finals.update(part.tobytes())
    return {"task": hashlib.sha256(said.encode()).hexdigest(), "finals": finals.hexdigest()}
