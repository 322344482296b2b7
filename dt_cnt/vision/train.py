"""Starting or resuming a vision run: settings, data, the loop, the result."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dt_cnt import config
from dt_cnt.config import ADJUSTABLE, Layer
from dt_cnt.engine import launch, ranks
from dt_cnt.engine.devices import using_threads
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.runs import Run
from dt_cnt.vision import datasets, presets
from dt_cnt.vision import settings as vision
from dt_cnt.vision.settings import GENERATED, VisionSettings
from dt_cnt.vision.splits import Streamed
from dt_cnt.vision.task import VisionTask

FREE = ADJUSTABLE | {"data.path"}  # the fingerprint says if the data is the same
MAX_CHECKED = 50_000  # image files that are all read once before a run starts


def _absolute(layer: Layer) -> Layer:
    path = layer.get("data.path")
    if isinstance(path, str) and path.strip():
        return layer | {"data.path": str(Path(path).expanduser().resolve())}
    return layer


def _experiment(layers: list[Layer]) -> tuple[Run, VisionSettings, dict[str, Any] | None]:
    run, layers = launch.split_out([_absolute(layer) for layer in layers])
    if run is None or not run.config.exists():
        settings = presets.resolve(layers)
        chosen = {"task", *config.merged(layers, settings.preset)}
        run = run or launch.default_run(f"{settings.task}-{settings.model.name}", settings, chosen)
        if not run.config.exists():
            run.check_usable()
            return run, settings, None
    saved = launch.saved_config(run, "vision")
    asked = config.merged(layers, saved["settings"].get("preset"))
    resumed = config.resumed(
        VisionSettings, saved["settings"], asked, run.folder, FREE, vision.ALIASES
    )
    return run, resumed, saved


def _check_settings(settings: VisionSettings) -> None:
    datasets.check_settings(settings)
    model, train = settings.model, settings.train
    too_small = train.batch_size < 2 * ranks.world().size
    if model.name != "vit" and model.norm == "batch" and (too_small or train.micro_batch):
        raise UserError(
            "BatchNorm needs a --batch-size of at least 2 a process, and no "
            "train.micro_batch. --set model.norm=group has neither limit."
        )


def check(layers: list[Layer]) -> launch.Checked:
    """Refuse what can be refused without the data, and say how to try that."""
    _, settings, _ = _experiment(layers)
    _check_settings(settings)
    return launch.Checked(settings, (settings.task, settings.data), lambda: datasets.load(settings))


def _train(layers: list[Layer], world: ranks.World) -> dict[str, Any]:
    run, settings, saved = _experiment(layers)
    world.wait()  # until all have seen the folder as it was
    _check_settings(settings)
    where = settings.data.path or ("generated" if settings.task in GENERATED else "its usual place")
    if saved and run.result.exists() and saved["settings"]["data"]["path"] == settings.data.path:
        return launch.finished(run)
    device, threads = launch.announce(run, settings, saved, f"{settings.task} ({where})")
    with using_threads(threads):
        train, test, classes, held_out = datasets.load(settings)
        fingerprint = hashlib.sha256(train.fingerprint() + test.fingerprint()).hexdigest()
        launch.check_same_data(run, saved, fingerprint, where)
        if run.result.exists():
            return launch.finished(run)
        say(f"{len(train):,} training and {len(test):,} test examples, {len(classes):,} classes")
        for split in (train, test) if world.first and not saved else ():
            if isinstance(split, Streamed) and len(split) <= MAX_CHECKED:
                split.check()
        task = VisionTask(settings, train, test, classes, device)
        tested_on = {"split": "holdout" if held_out else "test"}
        with launch.claimed(run):
            if saved is None:
                data = {"fingerprint": fingerprint, "train": len(train), "test": len(test)}
                about = {"task": "vision", "updates": task.updates, "data": data | tested_on}
                launch.record(run, about, settings, device)
            named = {"dataset": settings.task, "method": settings.cnt.method, **tested_on}
            return launch.complete(task, run, settings.train, named)


def train_layers(layers: list[Layer]) -> dict[str, Any]:
    """Train with the user's layers of settings, of which later ones win."""
    with ranks.joined() as world:
        return _train(layers, world)


def train_vision(config: Mapping[str, Any] | str | Path) -> dict[str, Any]:
    """Do what `dt-cnt train-vision` does. Return result.json, with the run's folder under "run".

    `config` is a TOML file, or a mapping of flag names, dotted settings or whole sections.
    """
    if isinstance(config, str | Path):
        return train_layers([vision.read_config(Path(config))])
    return train_layers([vision.normalise(config)])
