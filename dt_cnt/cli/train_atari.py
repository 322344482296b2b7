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
    add("--transitions", type=flags.TRANSITIONS, metavar="N", help="how many steps of data")
    add("--data-seed", type=flags.SEED, metavar="N", help="picks the data (default: 0)")
    add("--policy", choices=["dt", "bc"], help="bc, behaviour cloning, sees no return")
    add("--top-fraction", type=flags.number(0, 1), metavar="X", help="train on the best episodes")
    add("--eval-episodes", type=flags.whole(0, 10_000), metavar="N", help="0 skips play")
    add("--eval-every", type=flags.COUNT, metavar="N", help="updates (default: only at the end)")
    add("--eval-targets", type=flags.number(), nargs="+", metavar="X", help="target returns")
    flags.add_training_flags(parser, "atari")
