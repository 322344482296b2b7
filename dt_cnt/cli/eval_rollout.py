"""Play a trained agent in the emulator."""

import argparse

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", nargs="?", type=flags.path, metavar="RUN", help="default: the latest under ./runs")
    add("--seeds", type=flags.whole(1, 10_000), default=10, metavar="N", help="games (default: 10)")
    add("--first-seed", type=flags.SEED, default=0, metavar="N", help="tune on 1000 and up")
    add("--target-return", type=flags.number(), nargs="+", action="extend", default=[], metavar="X")
    add("--protocol", choices=["data", "published"], help="default: the run's own")
    add("--sticky", type=flags.number(0, 1), metavar="P", help="chance that an action sticks")
    add("--max-steps", type=flags.COUNT, metavar="N", help="cut a game here (default: 27,000)")
    add("--num-envs", type=flags.whole(1, 1000), metavar="N", help="games at a time")
    add("--video", type=flags.path, metavar="FILE", help="film the first seed, as .mp4 or .gif")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true")
    parser.set_defaults(execute=execute)


def execute(args: argparse.Namespace) -> Outcome:
    from dt_cnt.runs import latest_run

    where = args.run or latest_run("atari").folder

    from dt_cnt.engine.devices import choose_device
    from dt_cnt.progress import say
    from dt_cnt.rl import rollout
    from dt_cnt.rl.agent import load_agent
    from dt_cnt.rl.rules import rules_for

    if args.video:
        from dt_cnt.rl import video

        video.check_path(args.video, len(args.target_return))
    agent = load_agent(where, choose_device(args.device))
    rules = rules_for(agent.card, args.protocol, args.sticky, args.max_steps)
    say(f"Playing {where}.")
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    report, firsts = rollout.play(agent, rules, seeds, args.target_return, args.num_envs)
    rollout.keep_report(where, report)
    if args.video:
        video.write_video(args.video, agent.card, rules, firsts)
        say(f"Wrote {args.video}.")
    return Outcome(rollout.format_report(report), report)
