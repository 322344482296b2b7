"""Train a Decision Transformer on an Atari game."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--game", help="Breakout, Pong, Qbert, Seaquest, or with --data any ALE game")
    add(
        "--data",
        metavar="PATH|builtin",
        help="a store, or anything that `import` reads (default: the game's DQN replay under "
        "./data, or else the built-in data)",
    )
    flags.add_rl_flags(parser, "atari")
