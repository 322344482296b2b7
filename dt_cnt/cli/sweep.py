"""Train a study: one run for each point of a grid of settings. The same command resumes it."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "the study")
    study = "a TOML file of settings and a grid, or the name of a built-in one, such as gym-mujoco"
    add("study", study, "FILE.toml", type=flags.path)
    flags.add_set(add, "replace an axis of the grid, or change a setting in every run")
    add("--dry-run", "check the runs and list them, but train nothing")
    add = flags.group(parser, "running it")
    jobs = "train N runs at a time (default: 1, or all of them with --slurm)"
    add("--jobs", jobs, type=flags.whole(1, 10_000))
    add("--slurm", "submit the runs to Slurm as a job array, instead of training them here")
    add = flags.group(parser, "output")
    add("--out", "the folder for the runs (default: runs/STUDY)", "DIR", type=flags.path)
    results = "add a line to this file for each finished run (default: results.jsonl in --out)"
    add("--results", results, "FILE.jsonl", type=flags.path)
    add("--wandb", "also log the runs to Weights & Biases, as one group")


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.studies.study import read_study

    assignments = [*args.set, "wandb=true"] if args.wandb else args.set
    study = read_study(args.study, args.out, assignments, args.results)

    from dt_cnt.studies import sweep

    if args.slurm:
        from dt_cnt.studies import slurm

        slurm.check_folder(study.folder)
    checked = sweep.check(study, here=not (args.slurm or args.dry_run))
    if args.dry_run:
        return flags.Outcome(sweep.listing(study))
    if args.slurm:
        executor = slurm.executor(study, args.jobs)
        sweep.prepare(study, checked)
        return flags.Outcome(slurm.describe(study, slurm.submit(study, executor)))
    sweep.prepare(study, checked)
    failures = sweep.run_here(study, args.jobs or 1)
    return flags.Outcome(sweep.summary(study, failures), exit_code=bool(failures))
