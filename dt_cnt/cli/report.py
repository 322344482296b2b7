"""Compare runs: write tables of their scores, statistical tests and figures."""

import argparse
from pathlib import Path

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "the report")
    folders = "run folders, results files of studies, folders that hold them, or hf://USER/NAME"
    add("folders", folders, "DIR", type=flags.path, nargs="+")
    control = (
        "compare all other runs with those that have this --name, method or KEY=VALUE "
        "(default: compare CNT with its baseline)"
    )
    add("--control", control, "NAME")
    by = "also plot the score against this setting, such as steps; it may be repeated"
    add("--by", by, "KEY", action="append", default=[])
    out = Path("runs/report")
    add("--out", f"the folder to write (default: {out})", "DIR", type=flags.path, default=out)


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.studies.report.write import write_report

    return flags.Outcome(write_report(args.folders, args.out, args.control, args.by))
