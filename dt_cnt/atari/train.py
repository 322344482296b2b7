"""Starting or resuming an Atari run: settings, data, the loop, the result."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from dt_cnt import config
from dt_cnt.atari import settings as atari
from dt_cnt.atari.datasets import BUILTIN, DataPlan, plan_data
from dt_cnt.atari.settings import AtariSettings
from dt_cnt.atari.task import AtariTask, check_model
from dt_cnt.config import ADJUSTABLE, Layer
from dt_cnt.data.store import Store, open_store
from dt_cnt.engine import launch, ranks
from dt_cnt.engine.devices import using_threads
from dt_cnt.engine.saving import unwrapped
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.runs import Run


@dataclass(frozen=True)
class Experiment:
    run: Run
    settings: AtariSettings
    plan: DataPlan | None  # None: the run's own store is still where it was
    saved: dict[str, Any] | None  # config.json, when resuming


def _resumed(run: Run, layers: list[Layer], custom: bool) -> Experiment:
    saved = launch.saved_config(run, "atari")
    if saved.get("custom_model") != custom:
        was = "the built-in model" if custom else "a model of your own"
        raise UserError(f"{run.folder} was started with {was}. Choose another --out.")
    chosen = config.merged(layers, saved["settings"].get("preset"))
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
    out, layers = launch.split_out(layers)
    if out and out.config.exists():
        return _resumed(out, layers, custom)
    chosen = config.merged(layers, None)
    first = atari.build({k: chosen[k] for k in ("game", "preset", "data.path") if k in chosen})
    plan = plan_data(first.game, first.data.path)
    preset = first.preset or ("paper" if plan.source == "dqn-replay" else "quick")
    chosen = config.merged(layers, preset) | {"data.path": plan.path}
    size = {"data.transitions": atari.BUILTIN_TRANSITIONS[preset]} if plan.path == BUILTIN else {}
    settings = atari.resolve(plan.game, preset, size | chosen)
    run = out or launch.default_run(plan.game, settings, ["game", *chosen], custom)
    if run.config.exists():
        return _resumed(run, layers, custom)
    run.check_usable()
    return Experiment(run, settings, plan, None)


def _store(experiment: Experiment) -> Store:
    if experiment.plan is None:
        return open_store((experiment.saved or {})["data"]["store"])
    store = experiment.plan.prepare(experiment.settings.data)
    launch.check_same_data(experiment.run, experiment.saved, store.fingerprint, store.path)
    return store


def check(layers: list[Layer]) -> launch.Checked:
    """Refuse what can be refused without the data, and say how to prepare that."""
    experiment = _experiment(layers, False)
    settings = experiment.settings
    data = settings.game, settings.data.path, settings.data.transitions, settings.data.seed
    return launch.Checked(settings, data, lambda: _store(experiment))


def _describe(store: Store) -> dict[str, Any]:
    return {
        "store": str(store.path.resolve()),
        "fingerprint": store.fingerprint,
        "source": store.source,
        "steps": len(store.actions),
        "episodes": len(store),
        "mean_return": store.returns.mean(),
        "best_return": store.returns.max(),
    }


def train_layers(layers: list[Layer], model: nn.Module | None = None) -> dict[str, Any]:
    """Train with the user's layers of settings, of which later ones win."""
    with ranks.joined() as world:
        with world.first_goes_first():
            experiment = _experiment(layers, model is not None)
            run, settings, plan = experiment.run, experiment.settings, experiment.plan
            if run.result.exists():
                if plan is not None:
                    _store(experiment)
                return launch.finished(run)
            if model is not None:
                check_model(model, settings.cnt)
            source = plan.source if plan else (experiment.saved or {})["data"]["source"]
            named = f"{source} {settings.game} ({settings.data.path})"
            device, threads = launch.announce(run, settings, experiment.saved, named)
            store = _store(experiment)
        say(f"{store.path}: {store!r}")
        with using_threads(threads), launch.claimed(run):
            task = AtariTask(settings, store, run, device, model)
            if experiment.saved is None:
                about: dict[str, Any] = {"task": "atari", "custom_model": model is not None}
                if model is not None:  # so that a report tells one such model from another
                    size = sum(parameter.numel() for parameter in model.parameters())
                    about |= {"model": f"{type(unwrapped(model)).__name__}, {size:,} parameters"}
                about |= {"updates": task.updates, "data": _describe(store)}
                launch.record(run, about, settings, device)
            return launch.complete(task, run, settings.train, {"game": store.game})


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
