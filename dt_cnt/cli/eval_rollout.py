"""Play a trained agent."""

import argparse

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_agent_flags(parser)
    add("--env", metavar="ID", help="outside Atari; default: the run's own")
    flags.add_env_args(parser)
    add("--seeds", type=flags.whole(1, 10_000), default=10, metavar="N", help="games (default: 10)")
    add("--first-seed", type=flags.SEED, default=0, metavar="N", help="tune on 1000 and up")
    add("--target-return", type=flags.number(), nargs="+", action="extend", default=[], metavar="X")
    add("--score", choices=["sum", "max"], help="of an episode's rewards (default: the run's)")
    add("--sticky", type=flags.number(0, 1), metavar="P", help="chance that an action sticks")
    add("--max-steps", type=flags.COUNT, metavar="N", help="cut a game here (Atari: 27,000)")
    add("--num-envs", type=flags.whole(1, 1000), metavar="N", help="games at a time")
    add("--video", type=flags.path, metavar="FILE", help="film the first seed, as .mp4 or .gif")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true")
    parser.set_defaults(command=execute)


def execute(args: argparse.Namespace) -> Outcome:
    from dt_cnt.runs import latest_run

    given = {name: value for name, value in vars(args).items() if name not in ("command", "json")}
    given["run"] = args.run or latest_run("atari", "gym").folder
    given["env_args"] = flags.env_args(args.env_args)

    from dt_cnt.evaluation.rollout import format_report
    from dt_cnt.evaluation.scoring import evaluate

    report = evaluate(**given)
    return Outcome(format_report(report), report)
