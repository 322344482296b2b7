"""Try each setting that affects speed on a GPU, and print a table of the timings."""

import argparse

from dt_cnt.cli import flags
from dt_cnt.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "what to time")
    add("--device", "the GPU, as cuda or cuda:N (default: the first)", "DEVICE", default="auto")
    presets = ["quick", "paper"]
    add("--preset", "the recipe to time (default: paper)", choices=presets, default="paper")
    flags.add_json(add)


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.runtime.devices import choose_device
    from dt_cnt_benchmarks.gpu_check import format_check, gpu_check

    device = choose_device(args.device)
    if device.type != "cuda":
        raise UserError("gpu-check needs a CUDA device. `dt-cnt benchmark` times the CPU.")
    figures = gpu_check(device, args.preset)
    return flags.Outcome(format_check(figures), figures)
