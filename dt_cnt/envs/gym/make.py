"""Making a Gymnasium environment as it was recorded, and checking it against data."""

import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import gymnasium
import numpy as np
from packaging.requirements import InvalidRequirement, Requirement

from dt_cnt.config import build
from dt_cnt.data.environment import (
    REPRODUCIBLE_WRAPPERS,
    Environment,
    Wrapper,
    without_module,
    without_version,
)
from dt_cnt.data.spaces import Space, Spaces, leaves
from dt_cnt.engine import source_files
from dt_cnt.envs.gym import maze, obstacle
from dt_cnt.errors import UserError

if obstacle.ID not in gymnasium.registry:
    gymnasium.register(
        obstacle.ID, f"{obstacle.__name__}:Obstacle", max_episode_steps=obstacle.STEPS
    )
    for name, layout in maze.IDS.items():
        limit, options = maze.LAYOUTS[layout].steps, {"layout": layout}
        gymnasium.register(name, f"{maze.__name__}:Maze", max_episode_steps=limit, kwargs=options)


def unmet(env: Environment) -> Iterator[str]:
    """Yield the data's requirements that the installed packages do not meet."""
    for text in env.requirements:
        try:
            wanted = Requirement(text)
            if not wanted.specifier.contains(version := metadata.version(wanted.name), True):
                yield f"{text}, and {version} is installed"
        except (InvalidRequirement, metadata.PackageNotFoundError):
            yield f"{text}, which is not installed"


def _wrapped(env: Any, wrapper: Wrapper, name: str) -> Any:
    if wrapper.options is None or wrapper.name not in REPRODUCIBLE_WRAPPERS:
        raise UserError(
            f"The data was recorded through {wrapper.name}, which cannot be rebuilt, and "
            f"{name} without it is another task. Register the whole task, and name it with --env."
        )
    options: dict[str, Any] = dict(wrapper.options)
    for key, value in options.items():  # restore the types that JSON turned into lists and text
        if key == "dtype":
            options[key] = np.dtype(value).type
        elif isinstance(value, list) and key != "filter_keys":
            options[key] = np.array(value) if key.startswith(("min_", "max_")) else tuple(value)
    return getattr(gymnasium.wrappers, wrapper.name)(env, **options)


def _describe(env: Any) -> Environment:
    """Describe a live environment without its options, which may not be JSON values."""
    return Environment.of_spec(vars(env.spec) | {"kwargs": {}})


def make(env: Environment, may_import: bool, render: bool = False) -> Any:
    """Make the environment. Set `may_import` only if the user typed the id, as in `module:ID`."""
    if ":" in env.id and not may_import:
        raise UserError(f"A file never causes an import. Pass --env {env.id} yourself.")
    if ":" in env.id:
        source_files.look_here()
    draws = render or any(wrapper.name == "AddRenderObservation" for wrapper in env.wrappers)
    options: dict[str, Any] = dict(env.options) | ({"render_mode": "rgb_array"} if draws else {})
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            made = gymnasium.make(env.id, max_episode_steps=env.max_steps, **options)
            registered = [wrapper.name for wrapper in _describe(made).wrappers]
            for wrapper in env.wrappers:
                if wrapper.name in registered:  # gymnasium.make has applied this one already
                    registered.remove(wrapper.name)
                else:
                    made = _wrapped(made, wrapper, env.id)
            return made
    except UserError:
        raise
    except Exception as error:  # environments and wrappers raise errors of any type
        unknown = isinstance(error, gymnasium.error.UnregisteredEnv) and not may_import
        advice = ["If a package registers it, pass --env package:ID."] if unknown else []
        advice += [f"The data needs {need}." for need in unmet(env)]
        reason = " ".join([*str(error).split(), *advice])
        raise UserError(f"Cannot make {env.id}: {reason}") from None


def with_arguments(env: Environment, arguments: Mapping[str, Any]) -> Environment:
    """Return the environment with --env-args applied."""
    options = env.options | dict(arguments)
    if "render_mode" in options:
        raise UserError("--env-args cannot set render_mode. Use --video to record a rollout.")
    limit = options.pop("max_episode_steps", env.max_steps)
    return build(Environment, env.model_dump() | {"options": options, "max_steps": limit})


def described(
    name: str | None,
    recorded: Environment | None = None,
    arguments: Mapping[str, Any] | None = None,
    declared: bool = True,
) -> Environment:
    """Return the environment for rollouts: the `recorded` one, overridden by --env and --env-args.

    If `name` is any version of the recorded environment, its options and wrappers are kept. Those
    that cannot be rebuilt are dropped, since --env names the whole task. `declared` is False if
    the data gave only an id, with no spaces or step limit.
    """
    task = recorded if name is None else Environment(id=name)
    if task is None:
        raise UserError("This run names no environment. Pass --env.")
    wrappers = task.wrappers
    if name and recorded and without_version(name) == without_version(recorded.id):
        name += (
            without_module(recorded.id).removeprefix(without_version(name))
            if without_module(name) == without_version(name)
            else ""
        )
        wrappers = recorded.wrappers
        changes = {"id": name, "wrappers": tuple(w for w in wrappers if w.options is not None)}
        same = without_module(name) == without_module(recorded.id)
        task = recorded.model_copy(update=changes | ({} if same else {"max_steps": None}))
    task = with_arguments(task, arguments or {})
    with make(task, name is not None) as env:
        made = _describe(env)
    module, present = task.id.removesuffix(without_module(task.id)), {w.name for w in made.wrappers}
    unlimited = (
        declared and recorded and without_module(recorded.id) == made.id and not task.max_steps
    )
    resolved = {
        "id": module + made.id,  # with its version
        "max_steps": None if unlimited else task.max_steps or made.max_steps,
        "wrappers": tuple(w for w in wrappers if w.options is not None or w.name in present),
        "entry_point": made.entry_point,
    }
    return task.model_copy(update=resolved)


def builtin_references(env: Environment | None) -> tuple[float, float] | None:
    """Return the random and expert scores of a built-in maze, unless its rules were changed."""
    if env is None or env.id not in maze.IDS or env.wrappers:
        return None
    name = maze.IDS[env.id]
    unchanged = env.options in ({}, {"layout": name}) and env.max_steps == maze.LAYOUTS[name].steps
    return maze.LAYOUTS[name].references if unchanged else None


def spaces_of(env: gymnasium.Env[Any, Any]) -> Spaces:
    name = env.spec.id if env.spec else "the environment"
    return Spaces.of_gymnasium(env.observation_space, env.action_space, name)


def _fits(given: Space, wanted: Space, declared: bool) -> bool:
    if not (declared or wanted.factors) and {given.shape, wanted.shape} <= {(), (1,)}:
        return True  # an inferred scalar space may be incomplete, so its values are checked instead
    fields = {"kind", "n", "start", "factors"}
    alike = given.model_dump(include=fields) == wanted.model_dump(include=fields)
    return alike and given.given_shape == wanted.shape


def _other_bounds(given: Space, wanted: Space) -> str:
    """Describe a value whose finite bounds differ, which suggests that its units differ."""
    ends = zip(given.low, given.high, wanted.low, wanted.high, strict=False)
    for place, (low, high, own_low, own_high) in enumerate(ends):
        for theirs, ours in (low, own_low), (high, own_high):
            if theirs is not None and ours is not None and not np.isclose(theirs, ours, 1e-5, 0):
                return f"value {place} runs from {low} to {high}, not from {own_low} to {own_high}"
    return ""


def require_spaces(
    env: gymnasium.Env[Any, Any], given: Spaces, whose: object, recorded: Environment | None = None
) -> Spaces:
    """Check that the `given` spaces match the environment's, and return the environment's.

    Observation bounds may differ if the environment is a version of the `recorded` one. Cameras
    keep the size that `given` shrinks them to.
    """
    own, title = spaces_of(env), env.spec.id if env.spec else "the environment"
    related = recorded and without_version(recorded.id) == without_version(title)
    related = related and recorded and all(w.options is not None for w in recorded.wrappers)
    for name in ("observation", "action"):
        ours, theirs = (dict(leaves(getattr(spaces, name).nest)) for spaces in (own, given))
        same_keys = ours.keys() == theirs.keys()
        if not (same_keys and all(_fits(theirs[k], ours[k], given.declared) for k in ours)):
            raise UserError(
                f"The {name}s of {whose} are {getattr(given, name)}, but those of "
                f"{title} are {getattr(own, name)}."
            )
        for key in ours if given.declared and (name == "action" or not related) else ():
            if how := _other_bounds(theirs[key], ours[key]):
                raise UserError(
                    f"The {name}s{key} of {whose} have other bounds than those of {title}: {how}. "
                    "Name the task that was recorded, with --env."
                )
    return own.model_copy(
        update={"observation": own.observation.with_cameras_of(given.observation)}
    )


def require_compatible(env: gymnasium.Env[Any, Any], model: Spaces, task: Environment) -> None:
    own, taken = require_spaces(env, model, "the model", task).action, model.action
    within = own.start <= taken.start and taken.start + taken.n <= own.start + own.n
    if own.kind != taken.kind or not within:
        raise UserError(f"The actions of the model are {taken}, but those of {task.id} are {own}.")


def user_modules(name: str) -> list[str]:
    """Return the user's modules that define or register an environment, for a run's identity."""
    if module := name.rpartition(":")[0]:
        source_files.look_here()
        return [module]
    specs = (
        spec for key, spec in gymnasium.registry.items() if name in (key, without_version(key))
    )
    makers = (getattr(spec.entry_point, "__module__", spec.entry_point) for spec in specs)
    modules = [str(maker).partition(":")[0] for maker in makers]
    return modules if source_files.fingerprint(modules, named=False) else []


def fingerprint(name: str) -> str | None:
    return source_files.fingerprint(user_modules(name))
