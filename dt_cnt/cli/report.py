"""Turn run folders into tables, verdicts and figures."""

import argparse
from pathlib import Path

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        type=flags.path,
        nargs="+",
        metavar="DIR",
        help="runs, results files, or folders of them",
    )
    add(
        "--control",
        metavar="NAME",
        help="test every other arm against this name, method or KEY=VALUE",
    )
    add("--by", action="append", default=[], metavar="KEY", help="plot the score against a setting")
    out = Path("runs/report")
    add("--out", type=flags.path, default=out, metavar="DIR", help=f"default: {out}")
    parser.set_defaults(command=execute)


def execute(args: argparse.Namespace) -> Outcome:
    from dt_cnt.studies.report.write import write_report

    return Outcome(write_report(args.folders, args.out, args.control, args.by))
