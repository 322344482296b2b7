"""Making a Gymnasium environment, and checking it against data."""

import os
import sys
import warnings
from typing import Any

import gymnasium

from dt_cnt.data.provenance import Environment
from dt_cnt.data.spaces import Space, Spaces, leaves
from dt_cnt.envs.gym import obstacle
from dt_cnt.errors import UserError

if obstacle.ID not in gymnasium.registry:
    gymnasium.register(
        obstacle.ID, f"{obstacle.__name__}:Obstacle", max_episode_steps=obstacle.STEPS
    )


def make(env: Environment, may_import: bool, render: bool = False) -> Any:
    """An id such as `module:Task-v0` imports its module, so only the user may give one."""
    if ":" in env.id and not may_import:
        raise UserError(f"A file never causes an import. Pass --env {env.id} yourself.")
    if ":" in env.id and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    options: dict[str, Any] = dict(env.options) | ({"render_mode": "rgb_array"} if render else {})
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return gymnasium.make(env.id, max_episode_steps=env.max_steps, **options)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError, OSError) as error:
        hint = "" if may_import else " If a package registers it, pass --env package:ID."
        raise UserError(f"Cannot make {env.id}: {' '.join(str(error).split())}{hint}") from None


def _bare(name: str) -> str:
    return name.rpartition(":")[2]


def described(name: str, recorded: Environment | None, declared: bool = True) -> Environment:
    """Return what --env names. It keeps the data's options, if that is of the same environment.

    Data that declares no spaces gave only an id, so the step limit is the registered one.
    """
    if recorded and declared and _bare(recorded.id) == _bare(name):
        return recorded.model_copy(update={"id": name})
    with make(Environment(id=name), True) as env:
        assert env.spec
        module = name.rpartition(":")[0]
        found = f"{module}:{env.spec.id}" if module else env.spec.id  # with its version
        return Environment(id=found, max_steps=env.spec.max_episode_steps)


def spaces_of(env: gymnasium.Env[Any, Any]) -> Spaces:
    name = env.spec.id if env.spec else "the environment"
    return Spaces.of_gymnasium(env.observation_space, env.action_space, name)


def _fits(given: Space, wanted: Space, declared: bool) -> bool:
    if not declared and {given.shape, wanted.shape} <= {(), (1,)}:
        return True  # one number a step: its values are checked instead
    return (given.kind, given.shape, given.n, given.start) == (
        wanted.kind,
        wanted.shape,
        wanted.n,
        wanted.start,
    )


def require_spaces(env: gymnasium.Env[Any, Any], given: Spaces, whose: object) -> Spaces:
    """Return the environment's spaces, or refuse those that it does not share."""
    own = spaces_of(env)
    for name in ("observation", "action"):
        ours, theirs = (dict(leaves(getattr(spaces, name).nest)) for spaces in (own, given))
        if ours.keys() != theirs.keys() or not all(
            _fits(theirs[k], ours[k], given.declared) for k in ours
        ):
            raise UserError(
                f"The {name}s of {whose} are {getattr(given, name)}, but those of "
                f"{env.spec.id if env.spec else 'the environment'} are {getattr(own, name)}."
            )
    return own
