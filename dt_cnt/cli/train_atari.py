"""Train a Decision Transformer, or another offline RL algorithm, on an Atari game."""

import argparse

from dt_cnt.cli import flags, training_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "data")
    add("--game", "any ALE game, such as Breakout (default: the one that the data names)", "GAME")
    data = (
        "one or more data sets: stores (our HDF5 files of episodes), anything that `prepare-data "
        "import` reads, or `builtin` to record a scripted policy for Breakout, Pong, Qbert or "
        "Seaquest (default: the game's DQN replay or collected store under ./data; without one, "
        "builtin for those four games, and for any other a DQN collects data first)"
    )
    add("--data", data, "PATH", nargs="+")
    size = "all of a store, 100,000 of built-in data with the quick preset, otherwise 500,000"
    training_flags.add_rl_data_flags(add, size)
    training_flags.add_rl_flags(parser, "dt, or chunked-dt with --chunk or --model mlp")
    training_flags.add_training_flags(parser, "paper for DQN replay data, otherwise quick")


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.envs.atari.settings import AtariSettings

    user_settings = training_flags.user_settings(args, AtariSettings)

    # These import torch, which --help and a mistyped flag need not wait for.
    from dt_cnt.engine.life_cycle import train
    from dt_cnt.training.task import ATARI_TASK

    train(ATARI_TASK, user_settings)
    return flags.Outcome()
