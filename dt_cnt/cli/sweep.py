"""Run every point of a study file, here or on Slurm. The same command resumes it."""

import argparse

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("study", type=flags.path, metavar="FILE.toml", help="or a name in atari_configs/studies")
    add("--out", type=flags.path, metavar="DIR", help="default: runs/ and the file's name")
    add("--results", type=flags.path, metavar="FILE.jsonl", help="default: results.jsonl in --out")
    add("--jobs", type=flags.whole(1, 10_000), metavar="N", help="runs at a time (default: 1)")
    add("--slurm", action="store_true", help="submit the runs as a job array, all at a time")
    add("--dry-run", action="store_true", help="check and list the runs")
    add("--wandb", action="store_true", help="log the runs to Weights & Biases, as a group")
    flags.add_set_flag(parser, "key=value")
    parser.set_defaults(command=execute)


def execute(args: argparse.Namespace) -> Outcome:
    from dt_cnt.studies.study import read_study

    assignments = [*args.set, "wandb=true"] if args.wandb else args.set
    study = read_study(args.study, args.out, assignments, args.results)

    from dt_cnt.studies import sweep

    if args.slurm:
        from dt_cnt.studies import slurm

        slurm.check_folder(study.folder)
    checked = sweep.check(study, here=not (args.slurm or args.dry_run))
    if args.dry_run:
        return Outcome(sweep.listing(study))
    if args.slurm:
        executor = slurm.executor(study, args.jobs)
        sweep.prepare(study, checked)
        return Outcome(slurm.describe(study, slurm.submit(study, executor)))
    sweep.prepare(study, checked)
    failures = sweep.run_here(study, args.jobs or 1)
    return Outcome(sweep.summary(study, failures), exit_code=bool(failures))
