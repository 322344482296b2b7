"""Train a Decision Transformer on any Gymnasium task."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", metavar="ID", help="default: the one that the data names; MODULE:ID imports")
    flags.add_env_args(parser)
    add(
        "--data",
        nargs="+",
        metavar="PATH|MINARI-ID|builtin",
        help="tables; Minari, D4RL, d3rlpy, Zarr, LeRobot, robomimic or .npz data; or stores "
        "(default: builtin, for CartPole-v1, Pendulum-v1 and dt_cnt's own tasks)",
    )
    flags.add_columns(parser)
    add(
        "--sample-steps",
        type=flags.SAMPLE_STEPS,
        metavar="N",
        help="in play (default: the preset's)",
    )
    flags.add_rl_flags(parser, "gym")
