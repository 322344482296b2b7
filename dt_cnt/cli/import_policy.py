"""Turn a DecisionTransformerModel of `transformers` into a run that plays and can be fine-tuned."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "input and output")
    source = "a folder that save_pretrained wrote, or USER/NAME on the Hugging Face Hub"
    add("source", source, "FOLDER_OR_HUB_ID")
    add("--out", "the run folder to write", "RUN", type=flags.path, required=True)

    about = "Such a model does not keep these. Take them from its model card or its training code."
    add = flags.group(parser, "how the model was trained", about)
    env = "its Gymnasium environment; MODULE:ID imports your module first"
    add("--env", env, "ID", required=True)
    flags.add_env_args(add)
    statistics = "a file with the arrays `mean` and `std`, which standardised its states"
    add("--state-stats", statistics, "FILE.npz", type=flags.path, required=True)
    scale = "what its returns-to-go were divided by (default: 1,000)"
    add("--return-scale", scale, "X", type=flags.number(1e-9, 1e12), default=1000.0)
    context = "its context length in steps (default: 20, or the max_length in its config.json)"
    add("--context", context, type=flags.whole(1, 1024))
    target = (
        "the run's default target return, unscaled (default: the Decision Transformer paper's for "
        "Hopper, HalfCheetah and Walker2d; required for other tasks)"
    )
    add("--target-return", target, "X", type=flags.number())


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.sharing.importing import import_policy

    given = {name: value for name, value in vars(args).items() if name != "command"}
    given["env_args"] = flags.env_args(args.env_args)
    card = import_policy(**given)
    return flags.Outcome(
        f"Wrote {args.out}, with a context of {card.model.context} steps and returns divided by "
        f"{args.return_scale:g}.\nIts rollouts ask for a return of {card.default_target:g}, unless "
        "you pass --target-return."
    )
