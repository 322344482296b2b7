"""Estimate what policies would score, from logs alone."""

import argparse

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="*", type=flags.path, metavar="RUN", help="default: the latest under ./runs")
    add("--data", nargs="+", type=flags.path, default=[], metavar="PATH", help="default: the runs'")
    flags.add_columns(parser)
    add("--target-return", type=flags.number(), nargs="+", action="extend", default=[], metavar="X")
    add("--max-steps", type=flags.COUNT, metavar="N", help="of an episode (default: the logs')")
    add("--kept", action="store_true", help="also the models that --keep-every kept")
    flags.add_own_parts(parser)
    add("--json", action="store_true")
    parser.set_defaults(command=execute)


def execute(args: argparse.Namespace) -> Outcome:
    from dt_cnt.runs import latest_run

    given = {name: value for name, value in vars(args).items() if name not in ("command", "json")}
    given |= {"runs": args.runs or latest_run("gym").folder, "columns": args.columns or ()}

    from dt_cnt.evaluation.estimation.command import estimate, format_estimates

    report = estimate(**given)
    return Outcome(format_estimates(report["policies"]), report)
