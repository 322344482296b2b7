"""Export one step of a trained policy to ONNX. The caller carries its state between steps."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.add_agent_flags(parser)
    add("--out", "the file to write (default: beside the model)", "FILE.onnx", type=flags.path)
    flags.add_plugins(parser)


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.runs import latest_run, model_file

    run = args.run or latest_run("atari", "gym").folder
    out = args.out or model_file(run, args.update).with_suffix(".onnx")

    import torch

    from dt_cnt.agent import load_agent
    from dt_cnt.evaluation import export
    from dt_cnt.evaluation.eval_config import env_overrides, eval_config_for

    export.check_path(out)
    agent = load_agent(run, torch.device("cpu"), args.model, args.encoder, args.update, args.policy)
    chosen = {name: getattr(args, name) for name in ("temperature", "sample_steps", "execute")}
    asked = env_overrides(args.protocol or agent.card.eval.protocol)
    export.export_policy(agent, eval_config_for(agent.card, asked, **chosen), out)
    return flags.Outcome(f"Wrote {out}.")
