"""Train an image classifier on one of the vision benchmarks, or on your own images."""

import argparse

from dt_cnt.cli import flags, training_flags

GENERATED = "shapes", "hard-shapes", "sort-of-clevr"
ON_DISK = "cifar10", "cifar100", "tiny-imagenet", "imagenet", "fashion-mnist", "folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "data and model")
    tasks = (
        f"the data set: {', '.join(GENERATED)} are generated; {', '.join(ON_DISK)} are read from "
        "disk, and `folder` is your own images, in a subfolder for each class (default: shapes)"
    )
    add("--task", tasks, "TASK", choices=GENERATED + ON_DISK)
    add("--data", "where the data set's files are (default: under ./data)", "PATH")
    models = "resnet18, resnet9, fastnet, caffenet, vit, or your own as MODULE:FACTORY"
    add("--model", f"the network: {models} (default: the preset's)", "NAME")
    channels = "give a convolutional network's first stage N channels (default: the preset's)"
    add("--channels", channels, type=flags.whole(1, 512))
    add = training_flags.add_training_flags(parser, "quick")
    epochs = "train for N passes over the data (default: the preset's length)"
    add("--epochs", epochs, type=flags.number(0, 1e6))


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.vision.settings import VisionSettings

    user_settings = training_flags.user_settings(args, VisionSettings)

    from dt_cnt.engine.life_cycle import train
    from dt_cnt.vision.train import TASK_SPEC

    train(TASK_SPEC, user_settings)
    return flags.Outcome()
