"""Train an image classifier on one of the vision benchmarks, or on your own images."""

import argparse

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome

GENERATED = "shapes", "hard-shapes", "sort-of-clevr"
ON_DISK = "cifar10", "cifar100", "tiny-imagenet", "imagenet", "fashion-mnist", "folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", choices=GENERATED + ON_DISK, help="default: shapes")
    add("--model", choices=["resnet18", "resnet9", "caffenet", "vit"], help="default: the preset's")
    add("--channels", type=flags.whole(1, 512), metavar="N", help="of the first stage")
    add("--data", metavar="PATH", help="where the task's files are (default: under ./data)")
    add("--epochs", type=flags.number(0, 1e6), metavar="N", help="passes over the data")
    flags.add_training_flags(parser)
    parser.set_defaults(execute=execute)


def execute(args: argparse.Namespace) -> Outcome:
    from dt_cnt.vision import settings

    layers = flags.training_layers(args, settings.read_config, settings.normalise)

    from dt_cnt.engine.launch import train
    from dt_cnt.vision.train import KIND

    train(KIND, layers)
    return Outcome()
