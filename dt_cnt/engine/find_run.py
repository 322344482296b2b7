"""Finding the run that a command asks for: a new one, or a saved one of the same experiment.

A saved run is resumed, or its result returned, only if its settings, its code and its initial
weights are the ones asked for. Otherwise the command is refused, or gets a folder of its own.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from dt_cnt import config, hub
from dt_cnt.config import Overlay
from dt_cnt.engine import plugins, source_files
from dt_cnt.engine.experiment import Experiment, S, TaskSpec, saved_identity
from dt_cnt.engine.identity import ADJUSTABLE
from dt_cnt.engine.init_from import InitialWeights
from dt_cnt.engine.model_fingerprint import describe_model
from dt_cnt.errors import MissingDataError, NoTaskError, UserError
from dt_cnt.files import file_hash
from dt_cnt.runs import RUNS, Run
from dt_cnt.settings.common import PLUGIN_FLAGS

PATHS = "data.path", "train.init_from"


def find(
    task: TaskSpec[S],
    overlays: list[Overlay],
    model: nn.Module | None = None,
    complete: bool = False,
) -> Experiment[S]:
    """Return the run that the user's overlays of settings ask for. Nothing is written."""
    named = [overlay["out"] for overlay in overlays if overlay.get("out") is not None]
    overlays = _without_options(for_the_runs_policy(task, overlays))
    run = Run(str(named[-1])) if named else None
    if run is None or not run.config.exists():
        new = _new(task, overlays, model, run)
        if not (run := new.run).config.exists():
            run.check_usable()
            return new
    return resume(task, run, Run.read(run.config), overlays, model, complete)


def _without_options(overlays: list[Overlay]) -> list[Overlay]:
    return [{k: v for k, v in one.items() if k not in config.COMMAND_OPTIONS} for one in overlays]


def for_the_runs_policy(task: TaskSpec[S], overlays: list[Overlay]) -> list[Overlay]:
    """Drop each config file whose `policies` omit the policy that the run will train.

    Without --policy, the data and the preset choose that policy, so it may not be `dt`.
    """
    applicable = config.for_policy(overlays)
    if not any("policies" in overlay for overlay in overlays):
        return applicable
    try:
        settings = task.resolve(_without_options(applicable)).settings
    except UserError:  # it is reported later, unless a saved run supplies what is missing
        return applicable
    chosen = {"model.policy": settings.model_dump()["model"].get("policy", "dt")}
    corrected = config.for_policy([chosen, *overlays])
    return applicable if corrected[1:] == applicable else corrected


def _new(
    task: TaskSpec[S], overlays: list[Overlay], model: nn.Module | None, run: Run | None
) -> Experiment[S]:
    """Without --out, name the folder after the user's settings, so the same command finds it."""
    settings, title, chosen, origins = task.resolve(overlays)
    given = frozenset(config.merged(overlays, settings.preset))
    about: dict[str, Any] = {}
    if settings.train.init_from:
        initial = InitialWeights(settings.train.init_from, task.schema.family)
        settings, title, _, origins = task.resolve([initial.overlay(), *overlays])
        origins = origins | dict.fromkeys(initial.overlay().keys() - given, "user (--init-from)")
        initial.check(settings)
        about["init_from"] = initial.described()
    keys = sorted({"preset", "cnt.method", "train.seed", *chosen} - ADJUSTABLE)
    about |= _user_code(settings, task.task_modules(settings, given) or [], model)
    about |= {"chosen": keys, "given": sorted(given)}
    new = Experiment(task, run or Run(RUNS), settings, about, given=given, origins=origins)
    data = settings.model_dump()["data"]
    digest = new.identity().digest(
        keys, data["path"] and "+".join([data["path"], *data.get("more", ())])
    )
    name = re.sub(r"[^\w.-]", "_", f"{title}-seed{settings.train.seed}-{digest}")
    return replace(new, run=run or Run(RUNS / name))


def resume(
    task: TaskSpec[S],
    run: Run,
    saved: dict[str, Any],
    overlays: list[Overlay],
    model: nn.Module | None = None,
    complete: bool = False,
) -> Experiment[S]:
    """Return a saved run with its saved settings. Refuse overlays that ask for something else.

    With `complete`, as in a study, the overlays describe the whole experiment, even if few.
    """
    started = saved_identity(task, saved, run.folder)
    given = config.merged(overlays, saved["settings"].get("preset"))
    settings = config.resumed(task.schema, saved["settings"], given, run.folder, ADJUSTABLE)
    for key, name in settings.plugins().items():
        if key not in given:
            raise UserError(
                f"{run.folder} was trained with a plugin, and a run folder never causes an import. "
                f"Pass {PLUGIN_FLAGS[key]} {name} again."
            )
    if complete or _describes_an_experiment(task, given, saved):
        _require_nothing_dropped(task, run, saved, overlays, given)
    task_modules = task.task_modules(settings, given)
    about = _user_code(settings, task_modules or [], model)
    if task_modules is None and "env" in saved.get("parts", ()):  # so it will not be run
        about["parts"] = about.get("parts", {}) | {"env": saved["parts"]["env"]}
    if saved.get("code_unchecked"):  # its fingerprints cannot be compared with new ones
        about = {key: about[key] for key in ("custom_model", "model") if key in about}
        about |= {key: saved[key] for key in ("parts", "model_fingerprint") if key in saved}
    source = given.get("train.init_from")
    available = source and (hub.is_remote(source) or Path(source).expanduser().exists())
    if source and (available or "init_from" not in saved):
        found = InitialWeights(source, task.schema.family).described()
        about["init_from"] = saved.get("init_from", found) | {"sha256": found["sha256"]}
    elif "init_from" in saved:  # a run with a checkpoint no longer needs that file
        about["init_from"] = saved["init_from"]
    finished = run.result.exists() or run.folder.is_file()  # or it is a line of a results file
    experiment = Experiment(task, run, settings, about, saved, finished, frozenset(given))
    started.require(experiment.identity(), run.folder)
    _require_same_files(experiment, saved)
    return experiment


def _user_code(settings: S, task_modules: list[str], model: nn.Module | None) -> dict[str, Any]:
    """Return the fingerprints of the user's model, plugins and environment, importing them."""
    named = {key: plugins.fingerprint(name) for key, name in settings.plugins().items()}
    if model is not None and "model.name" in named:
        raise UserError("The model is given twice: as an object, and by the setting `model`.")
    if of_task := source_files.fingerprint(task_modules):
        named["env"] = of_task
    return describe_model(model) | ({"parts": named} if named else {})


def _require_nothing_dropped(
    task: TaskSpec[S], run: Run, saved: dict[str, Any], overlays: list[Overlay], given: Overlay
) -> None:
    """Refuse a command that, in an empty folder, would initial another experiment than this run."""
    was = config.flatten(saved["settings"])
    try:
        now = config.flatten(task.resolve(overlays)[0].model_dump(mode="json"))
    except NoTaskError:
        return
    except MissingDataError:  # no preset can be chosen, so what was dropped counts as changed
        now = was | dict.fromkeys(set(saved["given"]) - {task.subject}, "its default")
    for key in [*saved["chosen"], *PATHS]:
        before, after = was.get(key), now.get(key)
        if key in PATHS:  # a results file has only the names
            before, after = (path and Path(path).name for path in (before, after))
        if key not in given and key not in task.named_by_data and before != after:
            raise UserError(
                f"{run.folder} was started with {key} = {was.get(key)}, and this command leaves "
                "that out. Give it too, or --out alone, to go on with that run. Another --out "
                "starts a new one."
            )


def _describes_an_experiment(task: TaskSpec[S], given: Overlay, saved: dict[str, Any]) -> bool:
    """Say whether a command states an experiment, and does more than point at a saved run.

    Giving the folder, the device, the data's new path or the run's plugins only points at it.
    """
    was = config.flatten(saved["settings"])
    user_code = {key for key in (*PLUGIN_FLAGS, task.subject) if ":" in str(was.get(key))}
    paths = given.get("data.path"), saved["settings"]["data"]["path"]
    restated = paths[0] and len({Path(str(path)).expanduser().resolve() for path in paths}) == 1
    return bool(restated or set(given) - ADJUSTABLE - user_code)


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
