"""Estimate the returns of trained policies from logged data, without an environment."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "policies")
    runs = "run folders or model files (default: the latest run under ./runs)"
    add("runs", runs, "RUN", type=flags.path, nargs="*")
    add("--kept", "also estimate the models that --keep-every kept", default=False)
    add("--target-return", flags.TARGETS, "X", type=flags.number(), **flags.REPEATED, default=[])
    add = flags.group(parser, "logs and output")
    data = "the logs to estimate from (default: the data that the runs were trained on)"
    add("--data", data, "PATH", type=flags.path, nargs="+", default=[])
    flags.add_columns(add)
    length = "estimate episodes of N steps (default: the task's time limit, or as in the logs)"
    add("--max-steps", length, type=flags.COUNT)
    flags.add_json(add)
    flags.add_plugins(parser)


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.runs import latest_run

    given = {name: value for name, value in vars(args).items() if name not in ("command", "json")}
    given |= {"runs": args.runs or latest_run("gym").folder, "columns": args.columns or ()}

    from dt_cnt.evaluation.estimation.command import estimate, format_estimates

    report = estimate(**given)
    return flags.Outcome(format_estimates(report["policies"]), report)
