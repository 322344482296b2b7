"""Finding and opening the data that a Gymnasium run trains on, and the environment for it.

Gymnasium itself is imported inside the functions that need it: training on a store does not.
"""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.discover import FORMATS_WITH_COLUMNS, locate, open_source, opener
from dt_cnt.data.environment import Environment, without_module
from dt_cnt.data.formats.roles import has_rewards, observes_camera
from dt_cnt.data.importer import Import
from dt_cnt.data.joining import joined
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.source import DataLocation, NamedColumns, ReadOptions, parse_columns
from dt_cnt.data.spaces import Spaces, leaves
from dt_cnt.data.store import Store, open_store
from dt_cnt.envs.family import BUILTIN, Family, FoundData, LoadedData
from dt_cnt.envs.gym.settings import GymSettings
from dt_cnt.envs.spec import GymEnvSpec
from dt_cnt.errors import NoTaskError, UserError
from dt_cnt.progress import say
from dt_cnt.settings.common import CAMERA_SIZE

if TYPE_CHECKING:
    from dt_cnt.engine.experiment import Experiment

GYM = ReadOptions(task="gym")


class EnvOptions(NamedTuple):
    """The user's --env, --env-args, --columns and --camera-size."""

    env: str | None = None  # it comes from the user and not from a file, so it may import a module
    arguments: Mapping[str, Any] = {}
    columns: NamedColumns = ()
    camera_size: int = CAMERA_SIZE


class GymFamily(Family[GymSettings]):
    schema = GymSettings

    def find(self, user: Overlay) -> FoundData:
        keys = "env", "preset", "data.path", "data.more", "data.columns"
        named = config.build_some(GymSettings, user, keys)
        env, path, seen = named.env, named.data.path, _Preview()
        if path is not None and not path.strip():
            raise UserError("--data is empty. Give a path, a Minari id, or `builtin`.")
        if path is None or path == BUILTIN:
            if env is None:
                raise NoTaskError("Name an environment, as in --env CartPole-v1, or pass --data.")
            from dt_cnt.envs.gym.builtin import recording
            from dt_cnt.envs.gym.make import described

            env, path = described(env).id, BUILTIN
            recording(env)  # refuses an environment that has no scripted policy
        else:
            found = locate(path, GYM)
            seen = _preview(found, named.data.columns)
            env, path = env or seen.env, str(found.path.resolve())
        location: Overlay = {"env": env, "data.path": path}
        if more := named.data.more:
            location["data.more"] = [str(locate(one, GYM).path.resolve()) for one in more]
        demonstrations = seen.has_cameras or not seen.has_rewards
        cloning = demonstrations and user.get("model.policy", "chunked-bc") == "chunked-bc"
        return FoundData(
            location,
            title=(env or Path(path).stem).rpartition(":")[2].rpartition("/")[2],
            preset=named.preset or ("demos" if cloning else "quick"),
            has_rewards=seen.has_rewards,
            is_logs=seen.is_table and seen.has_rewards and env is None,
            has_cameras=seen.has_cameras,
        )

    def check(self, settings: GymSettings) -> None:
        if settings.eval.protocol != "data":
            raise UserError("eval.protocol is for Atari.")
        if settings.model.encoder == "objects":
            raise UserError("--encoder objects is for Atari.")

    def load(self, experiment: "Experiment[GymSettings]") -> LoadedData:
        settings, asked = experiment.settings, _asked_by(experiment)
        store = _open_run_store(experiment, asked)
        say("\n".join([f"{store.path}: {store!r}", *store.provenance.reading()]))
        facts: dict[str, Any] = {"recorded_as": _label_hashes(store)}
        if columns := store.provenance.columns:
            facts["columns"] = columns.model_dump(mode="json") | {"notes": store.provenance.notes}
        env_spec = _env_spec(store, asked, evaluates=settings.eval.episodes > 0)
        return LoadedData(store, env_spec, facts, {"env": settings.env}, asked.env)

    def data_name(self, experiment: "Experiment[GymSettings]") -> str:
        return f"{experiment.settings.env or 'logs'} ({experiment.settings.data.path})"

    def data_key(self, settings: GymSettings) -> Hashable:
        """Loading also checks the model's settings against the data, so they are included."""
        return repr(
            settings.model_dump(include={"env", "env_args", "data", "model", "eval", "cnt"})
        )

    def env_modules(self, settings: GymSettings, given: Iterable[str]) -> list[str] | None:
        named_only_by_a_file = ":" in (settings.env or "") and "env" not in given
        if settings.env is None or named_only_by_a_file or not find_spec("gymnasium"):
            return None
        from dt_cnt.envs.gym.make import user_modules

        return user_modules(settings.env)


class _Preview(NamedTuple):
    """What can be learned of the data without importing it."""

    env: str | None = None  # the environment that the data names
    has_rewards: bool = True
    is_table: bool = False
    has_cameras: bool = False  # that are observed


def _preview(found: DataLocation, columns: NamedColumns) -> _Preview:
    request = replace(GYM, columns=parse_columns(columns))
    if found.format in FORMATS_WITH_COLUMNS:
        with opener(found, request)() as recording:
            rewarded = has_rewards(recording, dict(request.columns))
            filmed = observes_camera(recording, dict(request.columns))
        # A table that seems to lack rewards goes on to its reader, which may ask for the column.
        if rewarded or not recording.tabular:
            return _Preview(None, rewarded, found.format == "table", filmed)
    provenance = open_source(found, request).provenance
    formats = found.format, provenance.origin.get("format"), provenance.origin.get("from")
    env, filmed = provenance.env, provenance.spaces.observation.has_camera
    return _Preview(env.id if env else None, provenance.has_rewards, "table" in formats, filmed)


def _asked_by(experiment: "Experiment[GymSettings]") -> EnvOptions:
    """The --env that a saved run was started with still counts, unless it would import a module."""
    settings, saved = experiment.settings, experiment.saved
    imports, given_now = ":" in (settings.env or ""), "env" in experiment.given
    if imports and not given_now and settings.eval.episodes:
        raise UserError(f"A file never causes an import. Pass --env {settings.env} yourself.")
    given_before = saved and not imports and "env" in saved["given"]
    env = settings.env if given_now or given_before else None
    return EnvOptions(env, settings.env_args, settings.data.columns, settings.data.camera_size)


def _absolute(*paths: str | None) -> list[Path]:
    return [Path(path or BUILTIN).expanduser().resolve() for path in paths]


def _untouched_since(store: Path, sources: list[Path]) -> bool:
    files = (file for source in sources for file in (source, *source.rglob("*")))
    return all(file.exists() and file.stat().st_ctime < store.stat().st_mtime for file in files)


def _open_run_store(experiment: "Experiment[GymSettings]", asked: EnvOptions) -> Store:
    data, saved = experiment.settings.data, experiment.saved
    path = data.path or BUILTIN
    # A saved run keeps using the store that it recorded or imported if the source is gone. An
    # unfinished run also does while its sources are untouched, since a newer reader may differ.
    if saved and (store := Path(saved["data"]["store"])).is_file():
        started = saved["settings"]["data"]
        sources = _absolute(path, *data.more)
        unmoved = _absolute(started["path"], *started.get("more", ())) == sources
        gone = started["path"] == path and not Path(path).exists()
        if gone or (not experiment.finished and unmoved and _untouched_since(store, sources)):
            return open_store(store)
    stores = [prepare(one, asked, data.transitions, data.seed) for one in (path, *data.more)]
    return joined(stores) if data.more else stores[0]


def prepare(path: str, asked: EnvOptions, transitions: int | None, seed: int) -> Store:
    """Open a store. Built-in data is recorded first, and other formats are imported first."""
    if path == BUILTIN:
        from dt_cnt.envs.gym import builtin

        if (file := builtin.builtin_path(str(asked.env), transitions, seed)).exists():
            return open_store(file)
        say(f"Recording a scripted policy, once, to {file}.")
        return builtin.record_builtin(file, str(asked.env), transitions, seed)
    job = import_job(path, asked, transitions, seed)
    if job.source.format == "store":
        store = open_store(Path(job.where))
        if job.transitions >= len(store.actions):
            return store
    return job.cached()


def import_job(path: str | Path, asked: EnvOptions, transitions: int | None, seed: int) -> Import:
    request = replace(GYM, columns=parse_columns(asked.columns), camera_size=asked.camera_size)
    if (
        asked.env and locate(path, GYM).format in FORMATS_WITH_COLUMNS
    ):  # these formats declare no spaces
        from dt_cnt.envs.gym.make import described, make, spaces_of

        with make(env := described(asked.env, None, asked.arguments), True) as made:
            request = replace(request, env=env, spaces=spaces_of(made))
    return Import.of(path, request, transitions, seed)


def relabelled(job: Import, asked: EnvOptions) -> Import:
    """Make the imported store name the user's environment, in place of the data's."""
    if job.request.env or not (asked.env or asked.arguments):
        return job
    provenance = job.source.provenance
    env, spaces = _checked_env(provenance, asked, job.where)
    changes = {"env": env, "spaces": spaces, "references": _references(provenance, env)}
    provenance = provenance.model_copy(update=changes)
    return replace(job, source=replace(job.source, provenance=provenance))


def _checked_env(
    data: GymProvenance, asked: EnvOptions, where: object
) -> tuple[Environment, Spaces]:
    """Return the environment to evaluate in and its spaces, which the data must fit."""
    from dt_cnt.envs.gym.make import described, make, require_spaces

    env = described(asked.env, data.env, asked.arguments, data.spaces.declared)
    with make(env, asked.env is not None) as made:
        return env, require_spaces(made, data.spaces, where, data.env)


def _references(data: GymProvenance, env: Environment | None) -> tuple[float, float] | None:
    """Return the two returns that a normalised score counts as 0 and as 100, if they are known."""
    if env and env.id.startswith("dt_cnt/"):
        from dt_cnt.envs.gym.make import builtin_references

        return builtin_references(env)
    return data.references if env and env.same_task(data.env) else None


def _env_spec(store: Store, asked: EnvOptions, evaluates: bool) -> GymEnvSpec:
    data: GymProvenance = store.provenance
    env, spaces = data.env, data.spaces
    if not (asked.env or env) and asked.arguments:
        raise UserError(f"{store.path} names no environment, so --env-args needs --env.")
    # A run that does not evaluate makes the environment only to learn what the data does not say.
    repeatable = env and all(wrapper.options is not None for wrapper in env.wrappers)
    differs = asked.arguments or (asked.env and not (repeatable and env and asked.env == env.id))
    lacks_spaces = env and not spaces.declared and (asked.env or ":" not in env.id)
    if (evaluates and env) or differs or lacks_spaces:
        from dt_cnt.envs.gym.make import unmet

        env, spaces = _checked_env(data, asked, store.path)
        if data.env and data.spaces.declared and not env.same_task(data.env):
            how = (
                "with other options"
                if without_module(env.id) == without_module(data.env.id)
                else f"in {env.id}"
            )
            say(f"The data is of {data.env.id}, and evaluation will be {how}.")
        for requirement in unmet(env):
            say(f"The data was recorded with {requirement}.")
    return GymEnvSpec(env=env, spaces=spaces, references=_references(data, env))


def _label_hashes(store: Store) -> dict[str, str]:
    """Hash what can change a result, other than the steps that the store's fingerprint covers."""
    data: GymProvenance = store.provenance
    env = data.env and data.env.model_dump(exclude={"entry_point", "requirements"})
    task = repr((env, data.spaces.model_dump(exclude_defaults=True), data.references))
    finals = hashlib.sha256(store.has_final.tobytes())
    for _, part in leaves(store.finals) if store.has_final.any() else ():
        finals.update(part.tobytes())
    return {"task": hashlib.sha256(task.encode()).hexdigest(), "finals": finals.hexdigest()}
