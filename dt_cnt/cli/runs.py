"""List the runs under a folder: what each is, how far it has come, and its score."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "the list")
    add("folder", "the folder to search (default: ./runs)", "DIR", type=flags.path, nargs="?")
    flags.add_json(add)


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.runs import RUNS
    from dt_cnt.studies.listing import format_runs, list_runs

    folder = args.folder or RUNS
    rows = list_runs(folder) if args.folder or RUNS.exists() else []
    return flags.Outcome(
        format_runs(rows) if rows else f"There is no run in {folder}.", {"runs": rows}
    )
