"""The life cycle of a run, for every task: name it, claim it, record or resume it, finish it."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from dt_cnt import config, identity
from dt_cnt.config import Overlay, RunSettings
from dt_cnt.engine import board, parts, ranks, saving
from dt_cnt.engine.devices import choose_device, computing, describe_machine, using_threads
from dt_cnt.engine.limits import cores
from dt_cnt.engine.loop import Loop, Task
from dt_cnt.engine.models import describe_model
from dt_cnt.engine.ranks import world
from dt_cnt.engine.tracking import tracked
from dt_cnt.engine.transfer import Start
from dt_cnt.errors import DivergedError, MissingDataError, UserError
from dt_cnt.identity import ADJUSTABLE, Identity
from dt_cnt.progress import say
from dt_cnt.runs import RUNS, Run

S = TypeVar("S", bound=RunSettings)


class Data(NamedTuple):
    """A task's data, read and ready."""

    facts: dict[str, Any]  # what config.json says of it, with its "fingerprint"
    headline: dict[str, Any]  # what result.json starts with
    make_task: Callable[[Run, torch.device, nn.Module | None], Task]
    older_fingerprint: str | None = None  # as format 1 took it, where that differs


@dataclass(frozen=True)
class Kind(Generic[S]):
    """What the life cycle needs to know of a task."""

    name: str
    schema: type[S]
    aliases: Mapping[str, str]
    # Apply the preset. Return the settings, the start of a folder's name, and the keys chosen.
    resolve: Callable[[list[Overlay]], tuple[S, str, Iterable[str]]]
    check: Callable[[S, nn.Module | None], None]  # refuse what can be refused without the data
    data_key: Callable[[S], Hashable]  # runs with the same have the same data
    data_name: Callable[["Experiment[S]"], str]
    load: Callable[["Experiment[S]"], Data]


@dataclass(frozen=True)
class Experiment(Generic[S]):
    kind: Kind[S]
    run: Run
    settings: S
    about: dict[str, Any] = field(default_factory=dict)  # for config.json
    saved: dict[str, Any] | None = None  # config.json, if it has been started
    finished: bool = False
    given: frozenset[str] = frozenset()  # the settings that this very command names

    def described(self, data: dict[str, Any] | None = None) -> dict[str, Any]:
        content = {"task": self.kind.name, **self.about}
        content |= {"settings": self.settings.model_dump(mode="json")}
        return content if data is None else content | {"data": data}

    def identity(self, data: dict[str, Any] | None = None) -> Identity:
        return Identity.of(self.described(data), self.kind.schema)


def _saved_identity(kind: Kind[S], saved: dict[str, Any], where: object) -> Identity:
    if saved.get("task") != kind.name or not {"settings", "data", "hardware"} <= set(saved):
        raise UserError(f"{where} holds no {kind.name} run. Choose another --out.")
    config.check_names(
        config.flatten(saved["settings"]), config.setting_names(kind.schema), f" in {where}"
    )
    return Identity.of(saved, kind.schema)


def _default_run(new: Experiment[S], title: str, keys: Iterable[str]) -> Run:
    """Name the run after what the user chose, so that the same command finds it again."""
    settings, asked = new.settings, new.identity()
    title = re.sub(r"[^\w.-]", "_", title)
    cql = asked.settings.get("model.policy") == "cql"
    start = f"{title}-{'cql' if cql else settings.cnt.method}-seed{settings.train.seed}"
    path = settings.model_dump()["data"]["path"]
    run = Run(RUNS / f"{start}-{asked.digest(keys, path)}")
    # Format 1 gave one name to every model of the user's own.
    older = Run(RUNS / f"{start}-{asked.without_fingerprint().digest(keys, path)}")
    if run.config.exists() or not older.config.exists():
        return run
    started = _saved_identity(new.kind, Run.read(older.config), older.folder)
    return older if started.same_model(asked) else run


def _about(settings: RunSettings, model: nn.Module | None) -> dict[str, Any]:
    """Return what config.json says of the user's own model and parts. This imports the parts."""
    named = {key: parts.fingerprint(name) for key, name in settings.parts().items()}
    if model is not None and "model.name" in named:
        raise UserError("The model is given twice: as an object, and by the setting `model`.")
    return describe_model(model) | ({"parts": named} if named else {})


def resume(
    kind: Kind[S],
    run: Run,
    saved: dict[str, Any],
    overlays: list[Overlay],
    model: nn.Module | None = None,
) -> Experiment[S]:
    """Return a saved run with its saved settings. Refuse overlays that contradict them."""
    started = _saved_identity(kind, saved, run.folder)
    chosen = config.merged(overlays, saved["settings"].get("preset"))
    settings = config.resumed(
        kind.schema, saved["settings"], chosen, run.folder, ADJUSTABLE, kind.aliases
    )
    for key, name in settings.parts().items():
        if key not in chosen:
            raise UserError(
                f"{run.folder} has a part of your own, and a run folder never causes an import. "
                f"Pass {config.PARTS[key]} {name} again."
            )
    about, source = _about(settings, model), chosen.get("train.init_from")
    if source and (Path(source).expanduser().exists() or "init_from" not in saved):
        about["init_from"] = Start(source, kind.name).described()
    elif "init_from" in saved:  # once it has a checkpoint, it can do without them
        about["init_from"] = saved["init_from"]
    experiment = Experiment(
        kind, run, settings, about, saved, run.result.exists(), frozenset(chosen)
    )
    started.require(experiment.identity(), run.folder)
    return experiment


def _new(
    kind: Kind[S], overlays: list[Overlay], model: nn.Module | None, run: Run | None
) -> Experiment[S]:
    settings, title, chosen = kind.resolve(overlays)
    about = {}
    if settings.train.init_from:
        start = Start(settings.train.init_from, kind.name)
        settings, title, _ = kind.resolve([start.overlay(), *overlays])
        start.check(settings)
        about["init_from"] = start.described()
    keys = sorted({"preset", "cnt.method", "train.seed", *chosen} - ADJUSTABLE)
    new = Experiment(kind, Run(RUNS), settings, _about(settings, model) | about | {"chosen": keys})
    given = frozenset(config.merged(overlays, settings.preset))
    return replace(new, run=run or _default_run(new, title, keys), given=given)


def find(kind: Kind[S], overlays: list[Overlay], model: nn.Module | None = None) -> Experiment[S]:
    """Return the run that the overlays ask for, new or saved. Nothing is written."""
    named = [overlay["out"] for overlay in overlays if overlay.get("out") is not None]
    overlays = [{key: value for key, value in one.items() if key != "out"} for one in overlays]
    run = Run(str(named[-1])) if named else None
    if run is None or not run.config.exists():
        new = _new(kind, overlays, model, run)
        if not (run := new.run).config.exists():
            run.check_usable()
            return new
    return resume(kind, run, Run.read(run.config), overlays, model)


def check(experiment: Experiment[S], model: nn.Module | None = None) -> None:
    """Refuse what can be refused without the data."""
    experiment.kind.check(experiment.settings, model)
    if experiment.settings.train.tensorboard:
        board.require()


def _start(experiment: Experiment[S], task: Task) -> None:
    if "init_from" in experiment.about and not experiment.run.checkpoint.exists():
        start = Start(str(experiment.settings.train.init_from), experiment.kind.name)
        if start.described() != experiment.about["init_from"]:
            raise UserError(f"{start.path} has changed. Start from a finished run or a kept model.")
        start.load_into(task.model)


def require_data(experiment: Experiment[S], saved: dict[str, Any] | None, data: Data) -> None:
    if saved is not None:
        known = [data.facts["fingerprint"], data.older_fingerprint]
        # Equal frames under another label would be played and reported in another way.
        labels = {"source", "recorded_as"} & set(saved["data"])
        relabelled = any(saved["data"][key] != data.facts.get(key) for key in labels)
        if saved["data"]["fingerprint"] not in known or relabelled:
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


def _announce(experiment: Experiment[S]) -> tuple[torch.device, int]:
    """Choose the device and the number of threads, and print a run's first lines."""
    settings, saved = experiment.settings, experiment.saved
    device, processes = choose_device(settings.train.device), world().size
    if processes > 1 and device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    # Resume with the recorded number of threads, since sums depend on how work is divided.
    recorded = min(saved["hardware"]["threads"], cores()) if saved else None
    threads = int(settings.train.threads or recorded or torch.get_num_threads())
    say(f"Data: {experiment.kind.data_name(experiment)}")
    say(f"Preset: {settings.preset}; method {settings.cnt.method}; seed {settings.train.seed}")
    several = f", in each of {processes} processes" if processes > 1 else ""
    say(f"Device: {device}, {threads} thread{'' if threads == 1 else 's'}{several}")
    say(f"Run folder: {experiment.run.folder}")
    chosen = experiment.about.get("chosen", ())
    idle = [key for key in chosen if key.startswith("cnt.") and key != "cnt.method"]
    if idle and not settings.cnt.conditional:
        say(f"The method is baseline, so {idle[0]} has no effect. --cnt turns CNT on.")
    return device, threads


def _record(experiment: Experiment[S], data: Data, task: Task) -> None:
    """Write config.json, or check the one that is there. Call it with the folder's lock held.

    Another process may have started a run here while this one was reading its data.
    """
    run = experiment.run
    if run.config.exists():
        saved = Run.read(run.config)
        _saved_identity(experiment.kind, saved, run.folder).require(
            experiment.identity(), run.folder
        )
        require_data(experiment, saved, data)
        return
    run.check_usable()
    machine = describe_machine(task.device)
    machine["hardware"]["processes"] = world().size
    run.write(run.config, experiment.described(data.facts) | {"updates": task.updates} | machine)


def rename(experiment: Experiment[S]) -> None:
    """Give a saved run the name that it is now asked for by."""
    run, name = experiment.run, experiment.settings.name
    if world().first and experiment.saved and experiment.saved["settings"].get("name") != name:
        with run.claimed():
            saved = Run.read(run.config)
            run.write(run.config, saved | {"settings": saved["settings"] | {"name": name}})
        say(f"The run in {run.folder} is now named {name}.")


def _has_model(run: Run) -> bool:
    with suppress(UserError, FileNotFoundError):
        return bool(saving.load_model(run.model))
    return False


def _finished(run: Run, model: nn.Module | None) -> dict[str, Any]:
    say(f"{run.folder} has finished already. Another --out starts a new run.")
    if _has_model(run):
        if model is not None:  # as training would have left it
            saving.load_weights(model, saving.load_model(run.model)[0], run.model)
    else:
        lost = f"{run.model} is missing or damaged. Writing it again takes the checkpoint and data."
        if model is not None:
            raise UserError(lost)
        say(lost)
    return Run.read(run.result) | {"run": str(run.folder)}


def _trained(loop: Loop) -> dict[str, Any]:
    """Train. A run that diverges leaves a record of it, since that is its outcome."""
    run, first = loop.run, world().first
    if first:
        run.diverged.unlink(missing_ok=True)
    try:
        return loop.train()
    except DivergedError:
        if first:
            run.write(run.diverged, {"update": loop.state.update})
        raise


def train(kind: Kind[S], overlays: list[Overlay], model: nn.Module | None = None) -> dict[str, Any]:
    """Train with the user's overlays of settings, of which later ones win.

    Return result.json, with the run's folder under "run".
    """
    with ranks.joined() as together:
        with together.first_goes_first():
            if model is not None and not isinstance(model, nn.Module):
                raise UserError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
            experiment = find(kind, overlays, model)
            run, settings = experiment.run, experiment.settings
            check(experiment, model)
            whole = experiment.finished and (_has_model(run) or not run.checkpoint.exists())
            device, threads = (torch.device("cpu"), 1) if whole else _announce(experiment)
            data = load([experiment])
            rename(experiment)
        if whole or data is None:
            return _finished(run, model)
        with (
            using_threads(threads),
            computing(settings.train, device),
            run.claimed() if together.first else nullcontext(),
        ):
            task = data.make_task(run, device, model)
            _start(experiment, task)
            loop = Loop(task, run, settings.train)
            if together.first:
                _record(experiment, data, task)
            together.wait()
            if run.result.exists():
                loop.restore()  # which writes the model file
                together.wait()
                return _finished(run, model)
            with tracked(run) if settings.train.wandb and together.first else nullcontext():
                figures = _trained(loop)
                if together.first:
                    run.write(run.result, data.headline | figures)
            together.wait()
    say(f"Finished. The model is {run.model}.")
    return Run.read(run.result) | {"run": str(run.folder)}
