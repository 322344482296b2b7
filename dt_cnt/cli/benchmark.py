"""Time training and play, side by side with d3rlpy and a plain implementation."""

import argparse
from pathlib import Path

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome
from dt_cnt.errors import UserError

PEER = Path(".venv-d3rlpy/bin/python")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--game", help="default: Breakout, or that of --data")
    add("--data", default="builtin", metavar="PATH|builtin", help="default: builtin")
    add("--transitions", type=flags.TRANSITIONS, default=100_000, metavar="N")
    add("--rounds", type=flags.whole(1, 1000), default=5, metavar="N", help="default: 5")
    parts = "vision: the narrow ResNet9; others: vectors, critics, sampling, ONNX"
    add("--only", choices=("atari", "vision", "others"), help=parts)
    add("--d3rlpy", type=flags.path, metavar="PYTHON", help=f"one that has it (default: {PEER})")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    flags.add_set_flag(parser, "section.key=value")
    add("--json", action="store_true")
    parser.set_defaults(command=execute)


def execute(args: argparse.Namespace) -> Outcome:
    if args.d3rlpy and not args.d3rlpy.is_file():
        raise UserError(f"--d3rlpy {args.d3rlpy} is not a file. Name an environment's python.")

    from dt_cnt_benchmarks.timing import benchmark, format_figures

    game = args.game or ("Breakout" if args.data == "builtin" else None)
    chosen = [f"transitions={args.transitions}", f"device={args.device}", *args.set]
    peer = args.d3rlpy or (PEER if PEER.is_file() else None)
    figures = benchmark(game, args.data, chosen, args.rounds, peer, args.only)
    return Outcome(format_figures(figures), figures)
