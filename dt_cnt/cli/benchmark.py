"""Time training and rollouts, side by side with d3rlpy and with a plain PyTorch implementation."""

import argparse
from pathlib import Path

from dt_cnt.cli import flags
from dt_cnt.errors import UserError

PEER = Path(".venv-d3rlpy/bin/python")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "what to time")
    parts = "time one part; `others` is vector observations, actor-critics, denoising and ONNX"
    add("--only", f"{parts} (default: all)", choices=("atari", "vision", "others"))
    add("--game", "the Atari game (default: the one that --data names, or Breakout)", "GAME")
    add(
        "--data", "the Atari data, as for train-atari (default: builtin)", "PATH", default="builtin"
    )
    steps = "use about N steps of that data (default: 100,000)"
    add("--transitions", steps, type=flags.TRANSITIONS, default=100_000)
    flags.add_set(add, "change any setting of train-atari, as in --set train.bf16=true")
    add = flags.group(parser, "how to time it")
    add("--rounds", "repeat each timing N times (default: 5)", type=flags.whole(1, 1000), default=5)
    peer = f"a Python that has d3rlpy installed (default: {PEER}, if it exists)"
    add("--d3rlpy", peer, "PYTHON", type=flags.path)
    flags.add_device(add)
    flags.add_json(add)


def execute(args: argparse.Namespace) -> flags.Outcome:
    if args.d3rlpy and not args.d3rlpy.is_file():
        raise UserError(f"--d3rlpy {args.d3rlpy} is not a file. Name an environment's python.")

    from dt_cnt_benchmarks.timing import benchmark, format_figures

    game = args.game or ("Breakout" if args.data == "builtin" else None)
    chosen = [f"transitions={args.transitions}", f"device={args.device}", *args.set]
    peer = args.d3rlpy or (PEER if PEER.is_file() else None)
    figures = benchmark(game, args.data, chosen, args.rounds, peer, args.only)
    return flags.Outcome(format_figures(figures), figures)
