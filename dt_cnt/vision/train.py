"""Connects vision to engine/life_cycle.py: resolves and checks settings, and loads the data."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dt_cnt.config import Overlay
from dt_cnt.engine import experiment as experiments
from dt_cnt.engine import life_cycle
from dt_cnt.errors import MissingDataError, UserError
from dt_cnt.progress import say
from dt_cnt.runs import Run
from dt_cnt.runtime import distributed
from dt_cnt.settings.layers import Resolved
from dt_cnt.vision import datasets, presets
from dt_cnt.vision import settings as vision
from dt_cnt.vision.settings import GENERATED, VisionSettings
from dt_cnt.vision.splits import Streamed
from dt_cnt.vision.trainer import VisionTrainer

Experiment = experiments.Experiment[VisionSettings]


def _absolute(path: object) -> object:
    """Make a path absolute. Any other value is left for validation to refuse."""
    is_path = isinstance(path, str) and path.strip()
    return str(Path(str(path)).expanduser().resolve()) if is_path else path


def _resolve(overlays: list[Overlay]) -> Resolved[VisionSettings]:
    return presets.resolve_layers(
        [{k: _absolute(v) if k == "data.path" else v for k, v in one.items()} for one in overlays]
    )


def _check(settings: VisionSettings, _: nn.Module | None) -> None:
    datasets.check_settings(settings)
    has_batch_norm = settings.model.name in vision.CONVNETS and settings.model.norm == "batch"
    too_small = settings.train.batch_size < 2 * distributed.world().size
    if has_batch_norm and (too_small or settings.train.micro_batch):
        raise UserError(
            "BatchNorm needs a --batch-size of at least 2 for each process, and no "
            "train.micro_batch. --set model.norm=group has neither limit."
        )


def _data_name(experiment: Experiment) -> str:
    task, path = experiment.settings.task, experiment.settings.data.path
    return f"{task} ({path or ('generated' if task in GENERATED else 'the default location')})"


def _load(experiment: Experiment) -> experiments.Data:
    settings, saved = experiment.settings, experiment.saved
    try:
        train, test, classes, held_out = datasets.load(settings)
    except MissingDataError as error:
        if saved and saved["settings"]["data"]["path"] != _absolute(settings.data.path):
            raise UserError(str(error)) from None  # --data is wrong; the run's data may still exist
        raise
    say(f"{len(train):,} training and {len(test):,} test examples, {len(classes):,} classes")
    content = train.fingerprint() + test.fingerprint()
    if isinstance(train, Streamed) and isinstance(test, Streamed):
        content += ascii(classes).encode()
        if distributed.world().first and not saved:
            train.check()
            test.check()

    def make_trainer(run: Run, device: torch.device, model: nn.Module | None) -> VisionTrainer:
        return VisionTrainer(settings, train, test, classes, device)

    tested_on = {"split": "holdout" if held_out else "test"}
    facts = {"fingerprint": hashlib.sha256(content).hexdigest(), "train": len(train)}
    headline = {"dataset": settings.task, "method": settings.cnt.method, **tested_on}
    return experiments.Data(facts | {"test": len(test)} | tested_on, headline, make_trainer)


TASK_SPEC = experiments.TaskSpec(
    VisionSettings,
    _resolve,
    _check,
    data_key=lambda settings: (settings.task, settings.data),
    data_name=_data_name,
    load=_load,
)


def train_vision(config: Mapping[str, Any] | str | Path) -> dict[str, Any]:
    """Do what `dt-cnt train-vision` does. Return result.json, with the run's folder under "run".

    `config` is a TOML file, or a mapping of flag names, dotted settings or whole sections.
    """
    return life_cycle.train(TASK_SPEC, [VisionSettings.read(config)])
