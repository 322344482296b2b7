"""From what the user asked for to its run: a new one, or a saved one that is the same."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.engine import identity, plugins, source_files
from dt_cnt.engine.identity import ADJUSTABLE, Identity
from dt_cnt.engine.init_from import InitialWeights
from dt_cnt.engine.model_fingerprint import describe_model
from dt_cnt.engine.trainer import Trainer
from dt_cnt.errors import MissingDataError, NoTaskError, UserError
from dt_cnt.files import file_hash
from dt_cnt.runs import RUNS, Run
from dt_cnt.settings.common import PLUGIN_FLAGS, RunSettings
from dt_cnt.settings.layers import Origins, Resolved

S = TypeVar("S", bound=RunSettings)
PLUGIN_ARGUMENT = re.compile(r"(args|^algorithm)\.")
PATHS = "data.path", "train.init_from"


class Data(NamedTuple):
    """A task's data, read and ready."""

    facts: dict[str, Any]  # what config.json says of it, with its "fingerprint"
    headline: dict[str, Any]  # what result.json starts with
    make_trainer: Callable[[Run, torch.device, nn.Module | None], Trainer]


@dataclass(frozen=True)
class TaskSpec(Generic[S]):
    """What the life cycle needs to know of a task."""

    name: str
    schema: type[S]
    aliases: Mapping[str, str]
    resolve: Callable[[list[Overlay]], Resolved[S] | tuple[Any, Any, Any]]  # applies the preset
    check: Callable[[S, nn.Module | None], None]  # refuse what can be refused without the data
    data_key: Callable[[S], Hashable]  # runs with the same have the same data
    data_name: Callable[["Experiment[S]"], str]
    load: Callable[["Experiment[S]"], Data]
    # The modules of an environment of the user's own, given the settings that the command names.
    task_modules: Callable[[S, Iterable[str]], list[str] | None] = lambda settings, given: []
    method_name: Callable[[S], str] = lambda settings: f"method {settings.cnt.method}"


@dataclass(frozen=True)
class Experiment(Generic[S]):
    kind: TaskSpec[S]
    run: Run
    settings: S
    about: dict[str, Any] = field(default_factory=dict)  # for config.json
    saved: dict[str, Any] | None = None  # config.json, if it has been started
    finished: bool = False
    given: frozenset[str] = frozenset()  # the settings that this very command names
    origins: Origins = field(default_factory=dict)  # of a new run: the layer that set each setting

    def described(self) -> dict[str, Any]:
        settings = self.settings.model_dump(mode="json")
        return {"task": self.kind.name, **self.about, "settings": settings}

    def identity(self) -> Identity:
        return Identity.of(self.described(), self.kind.schema)

    def input_files(self) -> dict[str, Any]:
        """Return what config.json records of the files that the user's code reads."""
        modules = [plugins.module_of(name) for name in self.settings.plugins().values()]
        if "env" in self.about.get("parts", ()):
            modules += self.kind.task_modules(self.settings, self.given) or []
        values = config.flatten(self.settings.model_dump(mode="json"))
        arguments = [str(value) for key, value in values.items() if PLUGIN_ARGUMENT.search(key)]
        return source_files.input_files(modules, arguments)


def saved_identity(kind: TaskSpec[S], saved: dict[str, Any], where: object) -> Identity:
    if saved.get("task") != kind.name or not {"settings", "data", "hardware"} <= set(saved):
        raise UserError(f"{where} holds no {kind.name} run. Choose another --out.")
    config.check_names(
        config.flatten(saved["settings"]), config.setting_names(kind.schema), f" in {where}"
    )
    return Identity.of(saved, kind.schema)


def _own_code(settings: S, task_modules: list[str], model: nn.Module | None) -> dict[str, Any]:
    """Return what config.json says of the user's model, parts and task. This imports the parts."""
    named = {key: plugins.fingerprint(name) for key, name in settings.plugins().items()}
    if model is not None and "model.name" in named:
        raise UserError("The model is given twice: as an object, and by the setting `model`.")
    if of_task := source_files.fingerprint(task_modules):
        named["env"] = of_task
    return describe_model(model) | ({"parts": named} if named else {})


def _new(
    kind: TaskSpec[S], overlays: list[Overlay], model: nn.Module | None, run: Run | None
) -> Experiment[S]:
    """Without a `run`, name it after what the user chose, so that the same command finds it."""
    settings, title, chosen, origins = Resolved(*kind.resolve(overlays))
    given = frozenset(config.merged(overlays, settings.preset))
    about: dict[str, Any] = {}
    if settings.train.init_from:
        start = InitialWeights(settings.train.init_from, kind.name)
        settings, title, _, origins = Resolved(*kind.resolve([start.overlay(), *overlays]))
        origins = origins | dict.fromkeys(start.overlay().keys() - given, "user (--init-from)")
        start.check(settings)
        about["init_from"] = start.described()
    keys = sorted({"preset", "cnt.method", "train.seed", *chosen} - ADJUSTABLE)
    about |= _own_code(settings, kind.task_modules(settings, given) or [], model)
    about |= {"chosen": keys, "given": sorted(given)}
    new = Experiment(kind, run or Run(RUNS), settings, about, given=given, origins=origins)
    data = settings.model_dump()["data"]
    digest = new.identity().digest(
        keys, data["path"] and "+".join([data["path"], *data.get("more", ())])
    )
    name = re.sub(r"[^\w.-]", "_", f"{title}-seed{settings.train.seed}-{digest}")
    return replace(new, run=run or Run(RUNS / name))


def _require_nothing_dropped(
    kind: TaskSpec[S], run: Run, saved: dict[str, Any], overlays: list[Overlay], given: Overlay
) -> None:
    """Refuse a command that, in an empty folder, would start another experiment than this run."""
    was = config.flatten(saved["settings"])
    try:
        now = config.flatten(kind.resolve(overlays)[0].model_dump(mode="json"))
    except NoTaskError:
        return
    except MissingDataError:  # no preset can be chosen, so what was dropped counts as changed
        named = saved.get("given", ["cnt.method"] * (was["cnt.method"] != "baseline"))
        now = was | dict.fromkeys(set(named) - {"game", "env"}, "its default")
    for key in [*saved["chosen"], *PATHS]:
        before, after = was.get(key), now.get(key)
        if key in PATHS:  # a results file has only the names
            before, after = (path and Path(path).name for path in (before, after))
        if key not in given and key != "game" and before != after:  # a game goes with its data
            raise UserError(
                f"{run.folder} was started with {key} = {was.get(key)}, and this command leaves "
                "that out. Give it too, or --out alone, to go on with that run. Another --out "
                "starts a new one."
            )


def _describes_an_experiment(given: Overlay, saved: dict[str, Any]) -> bool:
    """Naming only the folder, how to compute, or where the data has moved to, describes none.

    Nor does naming the run's own code again, which it takes to resume at all.
    """
    was = config.flatten(saved["settings"])
    own_code = {key for key in (*PLUGIN_FLAGS, "env") if ":" in str(was.get(key))}
    paths = given.get("data.path"), saved["settings"]["data"]["path"]
    restated = paths[0] and len({Path(str(path)).expanduser().resolve() for path in paths}) == 1
    return bool(restated or set(given) - ADJUSTABLE - own_code)


def _require_same_files(experiment: Experiment[S], saved: dict[str, Any]) -> None:
    run = experiment.run
    edited = [
        path
        for path, digest in saved.get("reads", {}).items()
        if Path(path).is_file() and file_hash(path) != digest
    ]
    if saved.get("code_unchecked") and experiment.finished:  # only the files' dates can tell
        ended = (run.result if run.folder.is_dir() else run.folder).stat().st_mtime
        modules = map(plugins.module_of, experiment.settings.plugins().values())
        edited += ["Your own code"] if source_files.last_edit(modules) > ended else []
    if experiment.finished and (readers := saved.get("unnamed_reads")):
        raise UserError(
            f"{run.folder} has finished, but {readers[0]} reads a file that may have changed "
            "since. Choose another --out. To have that file checked in future, write its name in "
            "the source, or pass it as an argument."
        )
    if edited:
        raise UserError(f"{edited[0]} has changed since {run.folder} began. Choose another --out.")


def resume(
    kind: TaskSpec[S],
    run: Run,
    saved: dict[str, Any],
    overlays: list[Overlay],
    model: nn.Module | None = None,
    whole: bool = False,
) -> Experiment[S]:
    """Return a saved run with its saved settings. Refuse overlays that ask for something else.

    With `whole`, they are all of the experiment, however little they say.
    """
    started = saved_identity(kind, saved, run.folder)
    given = config.merged(overlays, saved["settings"].get("preset"))
    settings = config.resumed(
        kind.schema, saved["settings"], given, run.folder, ADJUSTABLE, kind.aliases
    )
    for key, name in settings.plugins().items():
        if key not in given:
            raise UserError(
                f"{run.folder} was trained with a plugin, and a run folder never causes an import. "
                f"Pass {PLUGIN_FLAGS[key]} {name} again."
            )
    if whole or _describes_an_experiment(given, saved):
        _require_nothing_dropped(kind, run, saved, overlays, given)
    task_modules = kind.task_modules(settings, given)
    about = _own_code(settings, task_modules or [], model)
    if task_modules is None and "env" in saved.get("parts", ()):  # not named, so it is not played
        about["parts"] = about.get("parts", {}) | {"env": saved["parts"]["env"]}
    if saved.get("code_unchecked"):
        about = {key: about[key] for key in ("custom_model", "model") if key in about}
        about |= {key: saved[key] for key in ("parts", "model_fingerprint") if key in saved}
    source = given.get("train.init_from")
    if source and (Path(source).expanduser().exists() or "init_from" not in saved):
        found = InitialWeights(source, kind.name).described()
        about["init_from"] = saved.get("init_from", found) | {"sha256": found["sha256"]}
    elif "init_from" in saved:  # once it has a checkpoint, it can do without them
        about["init_from"] = saved["init_from"]
    finished = run.result.exists() or run.folder.is_file()  # the second: a results file has it
    experiment = Experiment(kind, run, settings, about, saved, finished, frozenset(given))
    started.require(experiment.identity(), run.folder)
    _require_same_files(experiment, saved)
    return experiment


def find(
    kind: TaskSpec[S], overlays: list[Overlay], model: nn.Module | None = None, whole: bool = False
) -> Experiment[S]:
    """Return the run that the overlays ask for, new or saved. Nothing is written."""
    named = [overlay["out"] for overlay in overlays if overlay.get("out") is not None]
    overlays = [
        {key: value for key, value in overlay.items() if key not in config.COMMAND_OPTIONS}
        for overlay in config.for_policy(overlays)
    ]
    run = Run(str(named[-1])) if named else None
    if run is None or not run.config.exists():
        new = _new(kind, overlays, model, run)
        if not (run := new.run).config.exists():
            run.check_usable()
            return new
    return resume(kind, run, Run.read(run.config), overlays, model, whole)


def require_data(experiment: Experiment[S], saved: dict[str, Any] | None, data: Data) -> None:
    if saved is not None:
        was = saved["data"]
        # Equal steps under another label would be played and reported in another way.
        keys = {"source", "recorded_as", "train" if was.get("unchecked") else "fingerprint"}
        if any(was[key] != data.facts.get(key) for key in keys & set(was)):
            where = experiment.kind.data_name(experiment)
            raise identity.other_data(experiment.run.folder, f"{where} is not the same.")


def load(experiments: Sequence[Experiment[S]]) -> Data | None:
    """Read the data that the experiments share, and refuse any that was started on other data.

    Finished runs need no data. If theirs is gone, return None.
    """
    first = min(experiments, key=lambda one: (one.finished, one.saved is not None))
    try:
        data = first.kind.load(first)
    except MissingDataError:
        if first.finished:
            return None
        raise
    for experiment in experiments:
        require_data(experiment, experiment.saved, data)
    return data
