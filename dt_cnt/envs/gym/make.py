"""Making a Gymnasium environment as it was recorded, and checking it against data."""

import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import gymnasium
import numpy as np
from packaging.requirements import InvalidRequirement, Requirement

from dt_cnt.config import build
from dt_cnt.data.environment import REPEATABLE, Environment, Wrapper, bare, family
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
            if not wanted.specifier.contains(found := metadata.version(wanted.name), True):
                yield f"{text}, and {found} is installed"
        except (InvalidRequirement, metadata.PackageNotFoundError):
            yield f"{text}, which is not installed"


def _wrapped(env: Any, wrapper: Wrapper, name: str) -> Any:
    if wrapper.options is None or wrapper.name not in REPEATABLE:
        raise UserError(
            f"The data was recorded through {wrapper.name}, which play cannot make again, and "
            f"{name} without it is another task. Register the whole task, and name it with --env."
        )
    options: dict[str, Any] = dict(wrapper.options)
    for key, value in options.items():  # JSON has only lists and text
        if key == "dtype":
            options[key] = np.dtype(value).type
        elif isinstance(value, list) and key != "filter_keys":
            options[key] = np.array(value) if key.startswith(("min_", "max_")) else tuple(value)
    return getattr(gymnasium.wrappers, wrapper.name)(env, **options)


def _as_made(env: Any) -> Environment:
    """Leave out the options: those that it was registered with need not be plain values."""
    return Environment.of_spec(vars(env.spec) | {"kwargs": {}})


def make(env: Environment, may_import: bool, render: bool = False) -> Any:
    """An id such as `module:Task-v0` imports its module, so only the user may give one."""
    if ":" in env.id and not may_import:
        raise UserError(f"A file never causes an import. Pass --env {env.id} yourself.")
    if ":" in env.id:
        source_files.look_here()
    draws = render or any(wrapper.name == "AddRenderObservation" for wrapper in env.wrappers)
    options: dict[str, Any] = dict(env.options) | ({"render_mode": "rgb_array"} if draws else {})
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            made = gymnasium.make(env.id, max_episode_steps=env.max_steps, **options)
            registered = [wrapper.name for wrapper in _as_made(made).wrappers]
            for wrapper in env.wrappers:
                if wrapper.name in registered:  # the id brings this one itself
                    registered.remove(wrapper.name)
                else:
                    made = _wrapped(made, wrapper, env.id)
            return made
    except UserError:
        raise
    except Exception as error:  # each environment and wrapper refuses in its own way
        unknown = isinstance(error, gymnasium.error.UnregisteredEnv) and not may_import
        hints = ["If a package registers it, pass --env package:ID."] if unknown else []
        hints += [f"The data needs {need}." for need in unmet(env)]
        reason = " ".join([*str(error).split(), *hints])
        raise UserError(f"Cannot make {env.id}: {reason}") from None


def with_arguments(env: Environment, arguments: Mapping[str, Any]) -> Environment:
    """Apply --env-args."""
    options = env.options | dict(arguments)
    if "render_mode" in options:
        raise UserError("--env-args cannot set render_mode. --video films a game.")
    limit = options.pop("max_episode_steps", env.max_steps)
    return build(Environment, env.model_dump() | {"options": options, "max_steps": limit})


def described(
    name: str | None,
    recorded: Environment | None = None,
    arguments: Mapping[str, Any] | None = None,
    declared: bool = True,
) -> Environment:
    """Return the task to play: what --env and --env-args say, and else what was recorded.

    Any version of the recorded environment keeps its options and wrappers. But --env is the user's
    word for the whole task, so the wrappers that cannot be made again are then left out. Data that
    `declared` no spaces gave only an id.
    """
    asked = recorded if name is None else Environment(id=name)
    if asked is None:
        raise UserError("This run names no environment. Pass --env.")
    kept = asked.wrappers
    if name and recorded and family(name) == family(recorded.id):
        name += bare(recorded.id).removeprefix(family(name)) if bare(name) == family(name) else ""
        kept = recorded.wrappers
        changes = {"id": name, "wrappers": tuple(w for w in kept if w.options is not None)}
        same = bare(name) == bare(recorded.id)
        asked = recorded.model_copy(update=changes | ({} if same else {"max_steps": None}))
    asked = with_arguments(asked, arguments or {})
    with make(asked, name is not None) as env:
        found = _as_made(env)
    module, there = asked.id.removesuffix(bare(asked.id)), {w.name for w in found.wrappers}
    unlimited = declared and recorded and bare(recorded.id) == found.id and not asked.max_steps
    return asked.model_copy(
        update={
            "id": module + found.id,  # with its version
            "max_steps": None if unlimited else asked.max_steps or found.max_steps,
            "wrappers": tuple(w for w in kept if w.options is not None or w.name in there),
            "entry_point": found.entry_point,
        }
    )


def own_references(env: Environment | None) -> tuple[float, float] | None:
    """Return the random and expert scores of one of our own tasks, if it is unchanged."""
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
        return True  # one number a step: its values are checked instead
    fields = {"kind", "shape", "n", "start", "factors"}
    return given.model_dump(include=fields) == wanted.model_dump(include=fields)


def _other_bounds(given: Space, wanted: Space) -> str:
    """Name a value whose bounds differ, which shows other units. An open end shows nothing."""
    ends = zip(given.low, given.high, wanted.low, wanted.high, strict=False)
    for place, (low, high, own_low, own_high) in enumerate(ends):
        for theirs, ours in (low, own_low), (high, own_high):
            if theirs is not None and ours is not None and not np.isclose(theirs, ours, 1e-5, 0):
                return f"value {place} runs from {low} to {high}, not from {own_low} to {own_high}"
    return ""


def require_spaces(
    env: gymnasium.Env[Any, Any], given: Spaces, whose: object, recorded: Environment | None = None
) -> Spaces:
    """Return the environment's spaces, or refuse those that it does not share.

    The recorded task's own versions and options may bound its observations in another way.
    """
    own, title = spaces_of(env), env.spec.id if env.spec else "the environment"
    related = recorded and family(recorded.id) == family(title)
    related = related and recorded and all(w.options is not None for w in recorded.wrappers)
    for name in ("observation", "action"):
        ours, theirs = (dict(leaves(getattr(spaces, name).nest)) for spaces in (own, given))
        if ours.keys() != theirs.keys() or not all(
            _fits(theirs[k], ours[k], given.declared) for k in ours
        ):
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
    return own


def require_playable(env: gymnasium.Env[Any, Any], model: Spaces, task: Environment) -> None:
    own, taken = require_spaces(env, model, "the model", task).action, model.action
    within = own.start <= taken.start and taken.start + taken.n <= own.start + own.n
    if own.kind != taken.kind or not within:
        raise UserError(f"The actions of the model are {taken}, but those of {task.id} are {own}.")


def own_modules(name: str) -> list[str]:
    """Return those that the user has written an environment in, or named it by."""
    if module := name.rpartition(":")[0]:
        source_files.look_here()
        return [module]
    specs = (spec for key, spec in gymnasium.registry.items() if name in (key, family(key)))
    makers = (getattr(spec.entry_point, "__module__", spec.entry_point) for spec in specs)
    modules = [str(maker).partition(":")[0] for maker in makers]
    return modules if source_files.fingerprint(modules, named=False) else []


def fingerprint(name: str) -> str | None:
    return source_files.fingerprint(own_modules(name))
