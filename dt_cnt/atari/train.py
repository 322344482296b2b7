"""Starting or resuming an Atari run: settings, data, the loop, the result."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dt_cnt import config
from dt_cnt.atari import settings as atari
from dt_cnt.atari.datasets import BUILTIN, DataPlan, plan_data
from dt_cnt.atari.settings import AtariSettings
from dt_cnt.atari.task import AtariTask, check_model
from dt_cnt.config import ADJUSTABLE, Layer
from dt_cnt.data.store import Store, open_store
from dt_cnt.engine.devices import choose_device, describe_machine, using_threads
from dt_cnt.engine.loop import Loop
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.runs import RUNS, Run


@dataclass(frozen=True)
class Experiment:
    run: Run
    settings: AtariSettings
    plan: DataPlan | None  # None: the run's own store is still where it was
    saved: dict[str, Any] | None  # config.json, when resuming


def _chosen(layers: list[Layer], preset: str | None) -> Layer:
    merged: Layer = {}
    for layer in layers:
        merged |= atari.for_preset(layer, preset)
    return merged


def _default_folder(settings: AtariSettings, chosen: Layer, custom: bool) -> Path:
    """Name the run after what the user chose, so that the same command finds it again."""
    values = config.flatten(settings.model_dump(mode="json"))
    named = {"game", "preset", "data.path", "cnt.method", "train.seed"}
    identity = {key: values[key] for key in named | set(chosen) - ADJUSTABLE}
    digest = hashlib.sha256(json.dumps([identity, custom], sort_keys=True).encode()).hexdigest()
    return RUNS / f"{settings.game}-{settings.cnt.method}-seed{settings.train.seed}-{digest[:6]}"


def _resumed(run: Run, layers: list[Layer], custom: bool) -> Experiment:
    saved = Run.read(run.config)
    if saved.get("task") != "atari" or not {"settings", "data", "hardware"} <= set(saved):
        raise UserError(f"{run.folder} does not hold an Atari run. Choose another --out.")
    if saved.get("custom_model") != custom:
        was = "the built-in model" if custom else "a model of your own"
        raise UserError(f"{run.folder} was started with {was}. Choose another --out.")
    chosen = _chosen(layers, saved["settings"].get("preset"))
    # The data may have moved: its fingerprint decides whether it is the same.
    free = ADJUSTABLE | {"data.path"}
    settings = config.resumed(
        AtariSettings, saved["settings"], chosen, run.folder, free, atari.ALIASES
    )
    path = settings.data.path or BUILTIN
    if saved["settings"]["data"]["path"] in (path, str(Path(path).resolve())):
        if run.result.exists():
            return Experiment(run, settings, None, saved)
        with suppress(UserError):
            if Store(saved["data"]["store"]).fingerprint == saved["data"]["fingerprint"]:
                return Experiment(run, settings, None, saved)
    return Experiment(run, settings, plan_data(settings.game, path), saved)


def _experiment(layers: list[Layer], custom: bool) -> Experiment:
    chosen = _chosen(layers, None)
    out = chosen.get("out")
    layers = [{key: value for key, value in layer.items() if key != "out"} for layer in layers]
    if out is not None and Run(str(out)).config.exists():
        return _resumed(Run(str(out)), layers, custom)
    first = atari.build({k: chosen[k] for k in ("game", "preset", "data.path") if k in chosen})
    plan = plan_data(first.game, first.data.path)
    preset = first.preset or ("paper" if plan.source == "dqn-replay" else "quick")
    chosen = _chosen(layers, preset) | {"data.path": plan.path}
    size = {"data.transitions": atari.BUILTIN_TRANSITIONS[preset]} if plan.path == BUILTIN else {}
    settings = atari.resolve(plan.game, preset, size | chosen)
    run = Run(_default_folder(settings, chosen, custom) if out is None else str(out))
    if run.config.exists():
        return _resumed(run, layers, custom)
    run.check_usable()
    return Experiment(run, settings, plan, None)


def _store(experiment: Experiment) -> Store:
    saved = experiment.saved["data"] if experiment.saved else {}
    if experiment.plan is None:
        return open_store(saved["store"])
    store = experiment.plan.prepare(experiment.settings.data)
    if saved and store.fingerprint != saved["fingerprint"]:
        raise UserError(
            f"{experiment.run.folder} was started on other data than {store.path}. Pass the same "
            "--data to resume it, or another --out."
        )
    return store


def _threads(experiment: Experiment) -> int:
    """Resume with the recorded number of threads, since sums depend on how work is divided."""
    recorded = experiment.saved["hardware"]["threads"] if experiment.saved else None
    available = recorded and min(recorded, os.cpu_count() or recorded)
    return int(experiment.settings.train.threads or available or torch.get_num_threads())


def train_layers(layers: list[Layer], model: nn.Module | None = None) -> dict[str, Any]:
    """Train with the user's layers of settings, of which later ones win."""
    experiment = _experiment(layers, model is not None)
    run, settings, plan = experiment.run, experiment.settings, experiment.plan
    if run.result.exists():
        if plan is not None:
            _store(experiment)
        say(f"{run.folder} has finished already. Another --out starts a new run.")
        return Run.read(run.result) | {"run": str(run.folder)}
    if model is not None:
        check_model(model, settings.cnt.method)
    device, threads = choose_device(settings.train.device), _threads(experiment)
    source = plan.source if plan else (experiment.saved or {})["data"]["source"]
    say(f"Data: {source} {settings.game} ({settings.data.path})")
    say(f"Preset: {settings.preset}; method {settings.cnt.method}; seed {settings.train.seed}")
    say(f"Device: {device}, {threads} threads")
    say(f"Run folder: {run.folder}")
    store = _store(experiment)
    say(f"{store.path}: {store!r}")
    with using_threads(threads), run.claimed():
        task = AtariTask(settings, store, run, device, model)
        if experiment.saved is None:
            data = {
                "store": str(store.path.resolve()),
                "fingerprint": store.fingerprint,
                "source": store.source,
                "steps": len(store.actions),
                "episodes": len(store),
                "mean_return": store.returns.mean(),
                "best_return": store.returns.max(),
            }
            about = {"task": "atari", "custom_model": model is not None, "updates": task.updates}
            about |= {"settings": settings.model_dump(mode="json"), "data": data}
            run.write(run.config, about | describe_machine(device))
        figures = Loop(task, run, settings.train).train()
        result = run.write(run.result, {"game": store.game, **figures})
    say(f"Finished. The model is {run.model}.")
    return result | {"run": str(run.folder)}


def train_atari(
    config: Mapping[str, Any] | str | Path, model: nn.Module | None = None
) -> dict[str, Any]:
    """Do what `dt-cnt train-atari` does. Return result.json, with the run's folder under "run".

    `config` is a TOML file, or a mapping of flag names (`batch_size`, `out`), dotted settings
    (`optim.lr`) or whole sections. `model` replaces the Decision Transformer: it is called as
    `model(returns_to_go, states, actions, first_step)`, with `hint=(t, y)` unless the method is
    `baseline`, and returns logits (B, K, actions).
    """
    if isinstance(config, str | Path):
        return train_layers([atari.read_config(Path(config))], model)
    return train_layers([atari.normalise(config)], model)
