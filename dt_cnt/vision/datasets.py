"""From a task's name, and the path that the user gave, to training and test images."""

from pathlib import Path

import numpy as np
import torch

from dt_cnt.engine.seeds import generator
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.vision import clevr, shapes
from dt_cnt.vision.formats import cifar, fashion, folders
from dt_cnt.vision.settings import GENERATED, DataSettings, VisionSettings
from dt_cnt.vision.splits import Dataset, Resident, Split

DEFAULT_HOLDOUT = 0.1  # of a folder without validation images
SIZES = {"shapes": (50_000, 10_000), "sort-of-clevr": (9800, 200)}


def _generate(task: str, count: int, rng: np.random.Generator) -> Resident:
    if task == "shapes":
        return Resident.of(*shapes.generate(count, rng))
    scenes = clevr.make_scenes(count, rng)
    questions, answers = clevr.ask(scenes, rng)
    return Resident.of(clevr.render(scenes), answers.ravel(), questions.reshape(answers.size, -1))


def check_settings(settings: VisionSettings) -> None:
    task, data = settings.task, settings.data
    if task in GENERATED and data.path is not None:
        raise UserError(f"--task {task} is generated, and takes no --data. Name the data's --task.")
    if task not in GENERATED and (data.train_images or data.test_images):
        raise UserError(f"data.train_images and data.test_images do not apply to --task {task}.")
    if task == "sort-of-clevr" and (data.flip or data.pad or data.mixup):
        raise UserError("data.flip, data.pad and data.mixup would falsify Sort-of-CLEVR's answers.")
    if data.path is not None and not data.path.strip():
        raise UserError("--data is empty. Give a path.")


def _read(task: str, data: DataSettings) -> Dataset:
    if task in GENERATED:
        counts = data.train_images or SIZES[task][0], data.test_images or SIZES[task][1]
        train, test = (
            _generate(task, count, np.random.default_rng([data.seed, part]))
            for part, count in enumerate(counts)
        )
        return Dataset(train, test, shapes.CLASSES if task == "shapes" else clevr.ANSWERS)
    given = None if data.path is None else Path(data.path)
    if task == "fashion-mnist":
        return fashion.read(given)
    if task in cifar.VARIANTS:
        return cifar.read(task, given)
    return folders.read(task, given, data.size, data.workers)


def load(settings: VisionSettings) -> tuple[Split, Split, tuple[str, ...], bool]:
    """Return the splits, the classes' names, and whether the test split is a holdout."""
    data = settings.data
    train, test, classes = _read(settings.task, data)
    if test is not None and not data.holdout:
        return train, test, classes, False
    count = max(round((data.holdout or DEFAULT_HOLDOUT) * train.num_images), 1)
    if count >= train.num_images:
        raise UserError("There are too few training images to hold any out.")
    say(f"Testing on {count:,} of the {train.num_images:,} training images, held out at random.")
    order = torch.randperm(train.num_images, generator=generator(data.seed, "holdout"))
    kept, held = order[count:].sort().values, order[:count].sort().values
    return train.subset(kept), train.subset(held), classes, True
