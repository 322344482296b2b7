"""Train an image classifier on one of the vision benchmarks, or on your own images."""

import argparse

from dt_cnt.cli import flags

GENERATED = "shapes", "hard-shapes", "sort-of-clevr"
ON_DISK = "cifar10", "cifar100", "tiny-imagenet", "imagenet", "fashion-mnist", "folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", choices=GENERATED + ON_DISK, help="default: shapes")
    add("--model", help="resnet18, resnet9, fastnet, caffenet, vit, or your own as MODULE:FACTORY")
    add("--channels", type=flags.whole(1, 512), metavar="N", help="of the first stage")
    add("--data", metavar="PATH", help="where the task's files are (default: under ./data)")
    add("--epochs", type=flags.number(0, 1e6), metavar="N", help="passes over the data")
    flags.add_training_flags(parser, "vision")
