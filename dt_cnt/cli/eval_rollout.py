"""Run a trained agent in its environment, and print its scores."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.add_agent_flags(parser)
    add("--target-return", flags.TARGETS, "X", type=flags.number(), **flags.REPEATED, default=[])
    add = flags.group(parser, "episodes")
    seeds = "run N episodes at each target return, each with its own seed (default: 10)"
    add("--seeds", seeds, type=flags.whole(1, 10_000), default=10)
    first = "the first episode's seed; when tuning, start at 1000 to leave the default seeds unseen"
    add("--first-seed", f"{first} (default: 0, or 1,000,000 with --record)", type=flags.SEED)
    flags.add_env(add, "the run's; not for Atari")
    sticky = "on Atari, the probability of repeating the last action (default: the protocol's)"
    add("--sticky", sticky, "P", type=flags.number(0, 1))
    limit = "truncate episodes at N steps (default: the environment's limit; 27,000 on Atari)"
    add("--max-steps", limit, type=flags.COUNT)
    add("--score", f"{flags.SCORE} (default: the run's)", choices=["sum", "max"])
    add = flags.group(parser, "computation and output")
    add(
        "--num-envs",
        "run N episodes side by side (default: 50, or 10 with --record)",
        type=flags.whole(1, 1000),
    )
    flags.add_device(add)
    add("--video", "save the first seed's episodes as an .mp4 or .gif", "FILE", type=flags.path)
    add("--inspect", "draw on the video what the agent attends to, and its action probabilities")
    add("--record", "save every episode in a store (.h5) to train on", "FILE", type=flags.path)
    flags.add_json(add)
    flags.add_plugins(parser)


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.runs import latest_run

    given = {name: value for name, value in vars(args).items() if name not in ("command", "json")}
    given["run"] = args.run or latest_run("atari", "gym").folder
    given["env_args"] = flags.env_args(args.env_args)

    from dt_cnt.evaluation.rollout import format_report
    from dt_cnt.evaluation.scoring import evaluate

    report = evaluate(**given)
    return flags.Outcome(format_report(report), report)
