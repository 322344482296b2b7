"""The life cycle of a run, for every task: settings, data, model, training loop and result."""

import os
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.engine import checkpoints, tensorboard
from dt_cnt.engine.experiment import (
    Data,
    Experiment,
    S,
    TaskSpec,
    load,
    require_data,
    saved_identity,
)
from dt_cnt.engine.find_run import find
from dt_cnt.engine.init_from import InitialWeights
from dt_cnt.engine.loop import Loop
from dt_cnt.engine.model_fingerprint import resumable
from dt_cnt.engine.tracking import tracked
from dt_cnt.engine.trainer import Trainer
from dt_cnt.errors import DivergedError, UserError
from dt_cnt.progress import say
from dt_cnt.runs import Run
from dt_cnt.runtime import distributed
from dt_cnt.runtime.devices import choose_device, computing, describe_machine, using_threads
from dt_cnt.runtime.distributed import world
from dt_cnt.runtime.limits import cores
from dt_cnt.settings import layers
from dt_cnt.settings.conditions import refuse_unused, unmet_condition


def train(
    task: TaskSpec[S], overlays: list[Overlay], model: nn.Module | None = None
) -> dict[str, Any]:
    """Do one run. Return its result.json, with the run's folder under "run".

    `overlays` are the user's settings, from a config file and from flags. Later ones win.
    """
    with distributed.joined() as processes:  # there is only one, except under torchrun
        if model is not None:
            if not isinstance(model, nn.Module):
                raise UserError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
            processes.share_weights(model)

        with processes.rank_zero_first():
            # 1. The settings, and the run folder that they belong to.
            experiment = find(task, overlays, model)
            run, settings = experiment.run, experiment.settings
            check(experiment, model)
            if config.merged(overlays, None).get("dry_run"):
                return _dry_run(experiment)
            done = experiment.finished and (_has_model(run) or not run.checkpoint.exists())
            device, threads = (torch.device("cpu"), 1) if done else _announce(experiment)

            # 2. The data. It is imported or recorded first, if no store of it exists yet.
            data = load([experiment])
            rename(experiment)
        if done or data is None:
            return _earlier_result(run, model)

        with (
            using_threads(threads),
            resumable(model, experiment.about),
            computing(settings.train, device),
            run.claimed() if processes.first else nullcontext(),
        ):
            # 3. The model and its optimisers. For RL this builds `RlTrainer` (training/trainer.py).
            trainer = data.make_trainer(run, device, model)
            _load_initial_weights(experiment, trainer)
            processes.share_weights(trainer.model)
            loop = Loop(trainer, run, settings.train)
            if processes.first:
                _write_config(experiment, data, trainer)
            processes.wait()
            if run.result.exists():  # the run has finished, but its model file was lost
                loop.restore()
                processes.wait()
                return _earlier_result(run, model)

            # 4. The training loop (engine/loop.py), which saves the model and evaluates it.
            with tracked(run) if settings.train.wandb and processes.first else nullcontext():
                metrics = _run_loop(loop)
                if processes.first:
                    run.write(run.result, data.headline | metrics)
            processes.wait()
        say(f"Finished. The model is {run.model}.")
    return Run.read(run.result) | {"run": str(run.folder)}


def check(experiment: Experiment[S], model: nn.Module | None = None) -> None:
    """Refuse what can be refused without the data."""
    experiment.task.check(experiment.settings, model)
    refuse_unused(experiment.settings, experiment.origins)
    if experiment.settings.train.tensorboard:
        tensorboard.require()


def _load_initial_weights(experiment: Experiment[S], trainer: Trainer) -> None:
    if "init_from" in experiment.about and not experiment.run.checkpoint.exists():
        start = InitialWeights(
            str(experiment.settings.train.init_from), experiment.task.schema.family
        )
        if start.described()["sha256"] != experiment.about["init_from"]["sha256"]:
            raise UserError(f"{start.path} has changed. Start from a finished run or a kept model.")
        start.load_into(trainer.model, trainer.card(0))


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
    say(f"Data: {experiment.task.data_name(experiment)}")
    method = experiment.task.method_name(settings)
    say(f"Preset: {settings.preset}; {method}; seed {settings.train.seed}")
    several = f", in each of {processes} processes" if processes > 1 else ""
    say(f"Device: {device}, {threads} thread{'' if threads == 1 else 's'}{several}")
    say(f"Run folder: {experiment.run.folder}")
    for key in sorted(experiment.given):
        if condition := unmet_condition(settings, key):
            say(f"{key} has no effect: it applies only if {condition}.")
    return device, threads


def _write_config(experiment: Experiment[S], data: Data, trainer: Trainer) -> None:
    """Write config.json, or check the one that is there. Call it with the folder's lock held.

    Another process may have started a run here while this one was reading its data.
    """
    run = experiment.run
    if run.config.exists():
        saved = Run.read(run.config)
        started = saved_identity(experiment.task, saved, run.folder)
        started.require(experiment.identity(), run.folder)
        require_data(experiment, saved, data)
        return
    run.check_usable()
    machine = describe_machine(trainer.device)
    machine["hardware"]["processes"] = world().size
    facts: dict[str, Any] = {"data": data.facts, "updates": trainer.updates}
    facts |= experiment.input_files()
    run.write(run.config, experiment.described() | facts | machine)


def rename(experiment: Experiment[S]) -> None:
    """Give a saved run the --name of this command."""
    run, name = experiment.run, experiment.settings.name
    if world().first and experiment.saved and experiment.saved["settings"].get("name") != name:
        with run.claimed():
            saved = Run.read(run.config)
            run.write(run.config, saved | {"settings": saved["settings"] | {"name": name}})
        say(f"The run in {run.folder} is now named {name}.")


def _has_model(run: Run) -> bool:
    with suppress(UserError, FileNotFoundError):
        return bool(checkpoints.load_model(run.model))
    return False


def _earlier_result(run: Run, model: nn.Module | None) -> dict[str, Any]:
    say(f"{run.folder} has finished already. Another --out starts a new run.")
    if _has_model(run):
        if model is not None:  # as training would have left it
            checkpoints.load_weights(model, checkpoints.load_model(run.model)[0], run.model)
    else:
        lost = f"{run.model} is missing or damaged. Writing it again takes the checkpoint and data."
        if model is not None:
            raise UserError(lost)
        say(lost)
    return Run.read(run.result) | {"run": str(run.folder)}


def _run_loop(loop: Loop) -> dict[str, Any]:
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


def _dry_run(experiment: Experiment[S]) -> dict[str, Any]:
    """Print and return every setting, with the layer that set it."""
    settings, folder, origins = experiment.settings, experiment.run.folder, experiment.origins
    if experiment.saved:
        origins = dict.fromkeys(config.flatten(settings.model_dump()), "the saved run")
        origins |= dict.fromkeys(experiment.given, "user")
    explained = layers.explain(settings, origins)
    state = "finished" if experiment.finished else "to be resumed" if experiment.saved else "new"
    say(f"{layers.format_explanation(explained)}\nRun folder: {folder} ({state})")
    return {"run": str(folder), "settings": explained}
