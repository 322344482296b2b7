"""Reading or generating a task's images, then applying the holdout, subset and label noise."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.runtime.seeds import generator
from dt_cnt.vision import clevr, shapes
from dt_cnt.vision.formats import cifar, fashion, folders
from dt_cnt.vision.settings import GENERATED, SHAPES, DataSettings, VisionSettings
from dt_cnt.vision.splits import Dataset, Resident, Split

DEFAULT_HOLDOUT = 0.1  # the share that is held out of a folder with no validation images
# The default numbers of training and test images.
SIZES = dict.fromkeys(SHAPES, (50_000, 10_000)) | {"sort-of-clevr": (9800, 200)}


def _generate(task: str, count: int, rng: np.random.Generator) -> Resident:
    if task in SHAPES:
        return Resident.of(*shapes.generate(count, rng, task))
    scenes = clevr.make_scenes(count, rng)
    questions, answers = clevr.ask(scenes, rng)
    return Resident.of(clevr.render(scenes), answers.ravel(), questions.reshape(answers.size, -1))


def check_settings(settings: VisionSettings) -> None:
    task, data = settings.task, settings.data
    if task in GENERATED and data.path is not None:
        raise UserError(f"--task {task} is generated, and takes no --data. Name the data's --task.")
    if task not in GENERATED and data.test_images:
        raise UserError(f"data.test_images does not apply to --task {task}.")
    if task == "sort-of-clevr" and (data.flip or data.pad or data.mixup):
        raise UserError("data.flip, data.pad and data.mixup would falsify Sort-of-CLEVR's answers.")
    if task == "sort-of-clevr" and settings.eval.mirror:
        raise UserError("eval.mirror would falsify Sort-of-CLEVR's answers.")
    if data.path is not None and not data.path.strip():
        raise UserError("--data is empty. Give a path.")


def require_files(settings: VisionSettings) -> None:
    """Raise MissingDataError, which says how to get them, if the task's files are not there."""
    task, path = settings.task, None if settings.data.path is None else Path(settings.data.path)
    if task == "fashion-mnist":
        fashion.find(path)
    elif task not in GENERATED:
        (cifar if task in cifar.VARIANTS else folders).find(task, path)


def _read(task: str, data: DataSettings) -> Dataset:
    if task in GENERATED:
        counts = data.train_images or SIZES[task][0], data.test_images or SIZES[task][1]
        train, test = (
            _generate(task, count, np.random.default_rng([data.seed, split]))
            for split, count in enumerate(counts)
        )
        return Dataset(train, test, shapes.CLASSES if task in SHAPES else clevr.ANSWERS)
    path = None if data.path is None else Path(data.path)
    if task == "fashion-mnist":
        return fashion.read(path)
    if task in cifar.VARIANTS:
        return cifar.read(task, path, data.workers)
    return folders.read(folders.find(task, path), task, data.size, data.workers)


def _random_split(split: Split, count: int, seed: int, purpose: str) -> tuple[Split, Split]:
    """Return `count` images picked at random, and the rest."""
    order = torch.randperm(split.num_images, generator=generator(seed, purpose))
    return split.subset(order[:count].sort().values), split.subset(order[count:].sort().values)


def _mislabelled(split: Split, classes: int, data: DataSettings) -> Split:
    """Give a share of the examples a random wrong class. On shapes, flip that share of labels."""
    labels, draws = split.labels.flatten().clone(), generator(data.seed, "label noise")
    choices = 2 if split.labels.ndim == 2 else classes
    wrong = torch.randperm(len(labels), generator=draws)[: round(data.label_noise * len(labels))]
    labels[wrong] += torch.randint(1, choices, wrong.shape, generator=draws)
    return replace(split, labels=(labels % choices).view_as(split.labels))


def load(settings: VisionSettings) -> tuple[Split, Split, tuple[str, ...], bool]:
    """Return the splits, the classes' names, and whether the test split is a holdout."""
    data = settings.data
    train, test, classes = _read(settings.task, data)
    held_out = test is None or bool(data.holdout)
    if test is None or data.holdout:
        count = max(round((data.holdout or DEFAULT_HOLDOUT) * train.num_images), 1)
        if count >= train.num_images:
            raise UserError("There are too few training images to hold any out.")
        say(f"Testing on {count:,} of {train.num_images:,} training images, held out at random.")
        test, train = _random_split(train, count, data.seed, "holdout")
    if data.train_images and settings.task not in GENERATED:
        if data.train_images > train.num_images:
            raise UserError(
                f"data.train_images is {data.train_images:,}, but there are only "
                f"{train.num_images:,} images to train on."
            )
        train, _ = _random_split(train, data.train_images, data.seed, "subset")
    if data.label_noise:
        train = _mislabelled(train, len(classes), data)
    return train, test, classes, held_out
