"""Export a trained policy: to ONNX, or as a folder with a model card for the Hugging Face Hub."""

import argparse
from pathlib import Path

from dt_cnt import hub
from dt_cnt.cli import flags
from dt_cnt.errors import UserError

ACTING = "temperature", "sample_steps", "execute"
ONLY_FOR = {"onnx": ("protocol", *ACTING), "hub": ("push", "public", "seeds", "env")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_agent_flags(parser)
    add = flags.group(parser, "output")
    formats = (
        "onnx is one step of the policy, whose caller carries its state between steps; hub is the "
        "weights, a model card and a film (default: onnx)"
    )
    add("--to", formats, choices=list(ONLY_FOR), default="onnx")
    out = "the .onnx file (default: beside the model), or with --to hub a new folder"
    add("--out", out, "PATH", type=flags.path)
    add = flags.group(parser, "with --to hub")
    add("--push", "also upload the folder to this model repository", "USER/NAME")
    add("--public", "if --push creates the repository, make it public (default: private)")
    seeds = "play N episodes for the card's scores and film; 0 plays none (default: as the run did)"
    add("--seeds", seeds, type=flags.whole(0, 10_000))
    add("--env", "the environment to play in, if the run's is a MODULE:ID", "ID")
    flags.add_plugins(parser)


def _to_onnx(run: str | Path, args: argparse.Namespace) -> str:
    from dt_cnt.runs import model_file

    if hub.is_remote(run):  # "beside the model" would be in the Hub's cache
        out = args.out or Path(f"{Path(hub.parse(run)[0]).name}.onnx")
    else:
        out = args.out or model_file(run, args.update).with_suffix(".onnx")

    import torch

    from dt_cnt.agent import load_agent
    from dt_cnt.evaluation import export
    from dt_cnt.evaluation.eval_config import env_overrides, eval_config_for

    export.check_path(out)
    agent = load_agent(run, torch.device("cpu"), args.model, args.encoder, args.update, args.policy)
    chosen = {name: getattr(args, name) for name in ACTING}
    asked = env_overrides(args.protocol or agent.card.eval.protocol)
    export.export_policy(agent, eval_config_for(agent.card, asked, **chosen), out)
    return f"Wrote {out}."


def _to_hub(run: str | Path, args: argparse.Namespace) -> str:
    if args.out is None or hub.is_remote(args.out):
        raise UserError(
            "--to hub needs --out FOLDER, on this machine. --push USER/NAME uploads it."
        )
    if args.public and not args.push:
        raise UserError("--public needs --push USER/NAME.")

    from dt_cnt.sharing.publishing import publish

    names = *ONLY_FOR["hub"], "update", "model", "encoder", "policy"
    if address := publish(run, args.out, **{name: getattr(args, name) for name in names}):
        private = "" if args.public else " If the repository is new, it is private."
        return f"Wrote {args.out}, and pushed it to {address}.{private}"
    return f"Wrote {args.out}. Nothing was uploaded; --push USER/NAME does that."


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.runs import latest_run

    for to, names in ONLY_FOR.items():
        if to != args.to and (given := [name for name in names if getattr(args, name) is not None]):
            raise UserError(f"--{given[0].replace('_', '-')} is for --to {to}.")
    run = args.run or latest_run("atari", "gym").folder
    return flags.Outcome((_to_hub if args.to == "hub" else _to_onnx)(run, args))
