"""What the life cycle works with: a task, an experiment on that task, and its data."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.engine import identity, plugins, source_files
from dt_cnt.engine.identity import Identity
from dt_cnt.engine.trainer import Trainer
from dt_cnt.errors import MissingDataError, UserError
from dt_cnt.runs import Run
from dt_cnt.settings.common import RunSettings
from dt_cnt.settings.layers import Origins, Resolved

S = TypeVar("S", bound=RunSettings)
PLUGIN_ARGUMENT = re.compile(r"(args|^algorithm)\.")


class Data(NamedTuple):
    """A task's data, read and ready."""

    facts: dict[str, Any]  # what config.json records of the data, including its "fingerprint"
    headline: dict[str, Any]  # the first keys of result.json
    make_trainer: Callable[[Run, torch.device, nn.Module | None], Trainer]


@dataclass(frozen=True)
class TaskSpec(Generic[S]):
    """A kind of training. training/task.py defines Atari's and Gymnasium's."""

    schema: type[S]
    resolve: Callable[[list[Overlay]], Resolved[S]]  # applies the preset
    check: Callable[[S, nn.Module | None], None]  # refuse what can be refused without the data
    data_key: Callable[[S], Hashable]  # equal for runs that can share one `load`
    data_name: Callable[["Experiment[S]"], str]
    load: Callable[["Experiment[S]"], Data]
    # The user's modules that define the environment, given the settings that the command names.
    task_modules: Callable[[S, Iterable[str]], list[str] | None] = lambda settings, given: []
    method_name: Callable[[S], str] = lambda settings: f"method {settings.cnt.method}"
    subject: str = ""  # the setting that names the environment, if there is one
    named_by_data: tuple[str, ...] = ()  # settings that a command may omit, since the data has them


@dataclass(frozen=True)
class Experiment(Generic[S]):
    """A run that a command has asked for, before anything is loaded or trained."""

    task: TaskSpec[S]
    run: Run
    settings: S
    about: dict[str, Any] = field(default_factory=dict)  # further facts for config.json
    saved: dict[str, Any] | None = None  # its config.json, if the run was started before
    finished: bool = False
    given: frozenset[str] = frozenset()  # the settings that this command names
    origins: Origins = field(default_factory=dict)  # of a new run: the layer that set each setting

    def described(self) -> dict[str, Any]:
        settings = self.settings.model_dump(mode="json")
        return {"task": self.task.schema.family, **self.about, "settings": settings}

    def identity(self) -> Identity:
        return Identity.of(self.described(), self.task.schema)

    def input_files(self) -> dict[str, Any]:
        """Return what config.json records of the files that the user's code reads."""
        modules = [plugins.module_of(name) for name in self.settings.plugins().values()]
        if "env" in self.about.get("parts", ()):
            modules += self.task.task_modules(self.settings, self.given) or []
        values = config.flatten(self.settings.model_dump(mode="json"))
        arguments = [str(value) for key, value in values.items() if PLUGIN_ARGUMENT.search(key)]
        return source_files.input_files(modules, arguments)


def saved_identity(task: TaskSpec[S], saved: dict[str, Any], where: object) -> Identity:
    if saved.get("task") != task.schema.family or not {"settings", "data", "hardware"} <= set(
        saved
    ):
        raise UserError(f"{where} holds no {task.schema.family} run. Choose another --out.")
    config.check_names(
        config.flatten(saved["settings"]), config.setting_names(task.schema), f" in {where}"
    )
    return Identity.of(saved, task.schema)


def require_data(experiment: Experiment[S], saved: dict[str, Any] | None, data: Data) -> None:
    if saved is not None:
        was = saved["data"]
        # The same steps with another source or protocol would be evaluated in another way.
        keys = {"source", "recorded_as", "train" if was.get("unchecked") else "fingerprint"}
        if any(was[key] != data.facts.get(key) for key in keys & set(was)):
            where = experiment.task.data_name(experiment)
            raise identity.other_data(experiment.run.folder, f"{where} is not the same.")


def load(experiments: Sequence[Experiment[S]]) -> Data | None:
    """Read the data that the experiments share, and refuse any that was started on other data.

    Finished runs need no data. If theirs is gone, return None.
    """
    first = min(experiments, key=lambda one: (one.finished, one.saved is not None))
    try:
        data = first.task.load(first)
    except MissingDataError:
        if first.finished:
            return None
        raise
    for experiment in experiments:
        require_data(experiment, experiment.saved, data)
    return data
