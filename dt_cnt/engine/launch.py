"""What starting, resuming and finishing a run means for every task."""

import hashlib
import json
import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from dt_cnt.cnt.recipe import Recipe
from dt_cnt.config import ADJUSTABLE, Layer, TrainSettings, flatten
from dt_cnt.engine.devices import choose_device, describe_machine
from dt_cnt.engine.loop import Loop, Task
from dt_cnt.engine.ranks import world
from dt_cnt.engine.tracking import tracked
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.runs import RUNS, Run


class Settings(Protocol):
    @property
    def preset(self) -> str | None: ...

    @property
    def cnt(self) -> Recipe: ...

    @property
    def train(self) -> TrainSettings: ...

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


class Checked(NamedTuple):
    """A run whose settings have passed, as a study needs to know it."""

    settings: Settings
    data: Hashable  # runs with the same need `prepare` only once
    prepare: Callable[[], object]


def split_out(layers: list[Layer]) -> tuple[Run | None, list[Layer]]:
    """Return the folder that the user named, if any, and the layers without it."""
    named = [layer["out"] for layer in layers if layer.get("out") is not None]
    rest = [{key: value for key, value in layer.items() if key != "out"} for layer in layers]
    return Run(str(named[-1])) if named else None, rest


def default_run(name: str, settings: Settings, chosen: Iterable[str], custom: bool = False) -> Run:
    """Name the run after what the user chose, so that the same command finds it again."""
    values = flatten(settings.model_dump(mode="json"))
    keys = {"preset", "data.path", "cnt.method", "train.seed", *chosen} - ADJUSTABLE
    identity = json.dumps([{key: values[key] for key in keys}, custom], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:6]
    return Run(RUNS / f"{name}-{settings.cnt.method}-seed{settings.train.seed}-{digest}")


def saved_config(run: Run, task: str) -> dict[str, Any]:
    saved = Run.read(run.config)
    if saved.get("task") != task or not {"settings", "data", "hardware"} <= set(saved):
        raise UserError(f"{run.folder} holds no {task} run. Choose another --out.")
    return saved


def check_same_data(run: Run, saved: dict[str, Any] | None, fingerprint: str, name: object) -> None:
    if saved and saved["data"]["fingerprint"] != fingerprint:
        raise UserError(
            f"{run.folder} was started on other data than {name}. Pass the same --data to "
            "resume it, or another --out."
        )


def announce(
    run: Run, settings: Settings, saved: dict[str, Any] | None, data: str
) -> tuple[torch.device, int]:
    """Choose the device and the number of threads, and print a run's first lines."""
    device, processes = choose_device(settings.train.device), world().size
    if processes > 1 and device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    # Resume with the recorded number of threads, since sums depend on how work is divided.
    recorded = saved["hardware"]["threads"] if saved else None
    available = recorded and min(recorded, os.cpu_count() or recorded)
    threads = int(settings.train.threads or available or torch.get_num_threads())
    say(f"Data: {data}")
    say(f"Preset: {settings.preset}; method {settings.cnt.method}; seed {settings.train.seed}")
    several = f", in each of {processes} processes" * (processes > 1)
    say(f"Device: {device}, {threads} thread{'s' * (threads != 1)}{several}")
    say(f"Run folder: {run.folder}")
    return device, threads


def claimed(run: Run) -> AbstractContextManager[None]:
    return run.claimed() if world().first else nullcontext()


def record(run: Run, about: dict[str, Any], settings: Settings, device: torch.device) -> None:
    """Write config.json."""
    if world().first:
        machine = describe_machine(device)
        machine["hardware"]["processes"] = world().size
        run.write(run.config, about | {"settings": settings.model_dump(mode="json")} | machine)


def complete(
    task: Task, run: Run, settings: TrainSettings, about: dict[str, Any]
) -> dict[str, Any]:
    """Train to the end. Return result.json, with the run's folder under "run"."""
    with tracked(run) if settings.wandb and world().first else nullcontext():
        figures = Loop(task, run, settings).train()
        if world().first:
            run.write(run.result, about | figures)
    world().wait()
    say(f"Finished. The model is {run.model}.")
    return Run.read(run.result) | {"run": str(run.folder)}


def finished(run: Run) -> dict[str, Any]:
    say(f"{run.folder} has finished already. Another --out starts a new run.")
    return Run.read(run.result) | {"run": str(run.folder)}
