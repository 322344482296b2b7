"""Try and time every CUDA setting, and print a table to paste into a report."""

import argparse

from dt_cnt.cli.outcome import Outcome
from dt_cnt.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cuda or cuda:N")
    parser.add_argument("--preset", default="paper", choices=["quick", "paper"])
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(command=execute)


def execute(args: argparse.Namespace) -> Outcome:
    from dt_cnt.runtime.devices import choose_device
    from dt_cnt_benchmarks.gpu_check import format_check, gpu_check

    device = choose_device(args.device)
    if device.type != "cuda":
        raise UserError("gpu-check needs a CUDA device. `dt-cnt benchmark` times the CPU.")
    figures = gpu_check(device, args.preset)
    return Outcome(format_check(figures), figures)
