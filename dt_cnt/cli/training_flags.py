"""The flags that the training commands share, and how they become the user's settings."""

import argparse
from typing import TYPE_CHECKING

from dt_cnt.cli import flags
from dt_cnt.cli.flags import COUNT, SEED
from dt_cnt.cnt.recipe import METHODS
from dt_cnt.settings.algorithms import ALGORITHMS

if TYPE_CHECKING:
    from dt_cnt.config import Overlay
    from dt_cnt.settings.common import RunSettings

PRESETS = {
    "quick": "takes minutes on a CPU",
    "paper": "is the published recipe, where there is one",
    "demos": "is for copying demonstrations",
}


def user_settings(args: argparse.Namespace, task_settings: "type[RunSettings]") -> "list[Overlay]":
    """Return the settings of --config, of each --set, and of the other flags. Later ones win."""
    from dt_cnt.config import parse_assignment

    given = {name: value for name, value in vars(args).items() if value is not None}
    del given["command"]
    if "env_args" in given:
        given["env_args"] = flags.env_args(given["env_args"])
    overlays = [task_settings.read(given.pop("config"))] if args.config else []
    overlays += [task_settings.normalise(parse_assignment(text)) for text in given.pop("set")]
    return [*overlays, task_settings.normalise(given)]


def add_rl_data_flags(add: flags.Add, default_transitions: str) -> None:
    steps = f"record or sample about N steps of data (default: {default_transitions})"
    add("--transitions", steps, type=flags.TRANSITIONS)
    add("--data-seed", "the seed that records or samples the data (default: 0)", type=SEED)
    best = "train only on the highest-return episodes, up to this fraction of all steps"
    add("--top-fraction", f"{best} (default: 1)", "X", type=flags.number(0, 1))
    split = "train on N episodes, chosen by --seed, and validate on the others"
    add("--train-episodes", f"{split} (default: hold out a few percent)", type=COUNT)


def add_rl_flags(parser: argparse.ArgumentParser, default_policy: str) -> flags.Add:
    """Add the groups for the algorithm and for evaluation. Return the latter's `add`."""
    about = "MODULE:FACTORY names a class or function of yours; see docs/own-idea.md."
    add = flags.group(parser, "algorithm and model", about)
    names = f"the algorithm: {', '.join(ALGORITHMS)}, or your own class as MODULE:CLASS"
    names += "; td3bc needs continuous actions, and fqi takes no images"
    add("--policy", f"{names} (default: {default_policy})", "NAME")
    add("--critic", "short for --policy critic: imitate the data while maximising a learned Q")
    models = "the network: transformer, mlp, or your own as MODULE:FACTORY"
    add("--model", f"{models} (default: the preset's)", "NAME")
    encoders = "the observation encoder: objects or convolutions on Atari, or your MODULE:FACTORY"
    add("--encoder", f"{encoders} (default: the preset's)", "NAME")
    add("--chunk", "predict the next N actions at once (default: the preset's)", type=COUNT)

    add = flags.group(parser, "evaluation")
    episodes = "evaluate on N episodes; 0 skips evaluation (default: the preset's, usually 10)"
    add("--eval-episodes", episodes, type=flags.whole(0, 10_000))
    every = "evaluate every N updates (default: five times if that is cheap, otherwise at the end)"
    add("--eval-every", every, type=COUNT)
    targets = "the returns to ask the policy for (default: the preset's, usually the data's best)"
    add("--eval-targets", targets, "X", type=flags.number(), nargs="+")
    add("--execute", f"{flags.EXECUTE} (default: at most half of the chunk)", type=COUNT)
    add("--score", f"{flags.SCORE} (default: sum)", choices=["sum", "max"])
    return add


def add_training_flags(
    parser: argparse.ArgumentParser,
    default_preset: str,
    presets: tuple[str, ...] = ("quick", "paper"),
) -> flags.Add:
    """Add the groups that every training command has. Return the `add` of the group "training"."""
    about = (
        "In training, the network also sees a noisy copy of the action or label that it must "
        "predict. At test time it sees pure noise."
    )
    add = flags.group(parser, "Conditioning on Noisy Targets (CNT)", about)
    add("--cnt", "short for --method cnt")
    methods = (
        "baseline has no CNT; only-noise is the control that always gets pure noise; cnt is the "
        "paper's method; cnt-plus is our variant, which fades the noisy target out by the middle "
        "of training (default: the preset's, usually baseline)"
    )
    add("--method", methods, choices=METHODS)
    add("--noise", "the noise's distribution (default: gaussian)", choices=["gaussian", "laplace"])

    about = (
        "A preset is a file of settings that overrides the defaults. --config, --set and the other "
        "flags override the preset, in that order. docs/settings.md lists every setting."
    )
    add = flags.group(parser, "settings", about)
    about = "; ".join(f"{name} {PRESETS[name]}" for name in presets)
    add("--preset", f"{about} (default: {default_preset})", choices=presets)
    add("--config", "read settings from this TOML file", "FILE.toml", type=flags.path)
    flags.add_set(add, "change any setting, as in --set optim.lr=1e-3 train.bf16=true")
    add("--dry-run", "print every setting and where its value comes from, and train nothing")
    add("--allow-unused", "accept settings that this run would ignore (default: refuse them)")

    add = training = flags.group(parser, "training")
    add("--steps", "train for N updates (default: the preset's length)", type=COUNT)
    add("--batch-size", "use N samples in each update (default: the preset's)", type=COUNT)
    add("--seed", "the seed of the weights, the batches and the noise (default: 0)", type=SEED)
    flags.add_device(add, default=None)
    add("--init-from", "start from this run's weights (default: random weights)", "RUN")
    builtin = "a built-in optimiser such as muon, or your own as MODULE:FACTORY"
    add("--optimiser", f"{builtin} (default: the preset's)", "NAME")
    add("--loss", "your own loss (default: cross-entropy, or squared error)", "MODULE:FACTORY")

    add = flags.group(parser, "output")
    out = "the run folder; a run that is already there is resumed (default: a folder under ./runs)"
    add("--out", out, "DIR", type=flags.path)
    add("--name", "the run's label in reports (default: made from its settings)", "TEXT")
    add("--checkpoint-every", "checkpoint every N updates (default: every minute)", type=COUNT)
    keep = "keep a copy of the model every N updates (default: keep only the latest)"
    add("--keep-every", keep, type=COUNT)
    add("--tensorboard", "also write TensorBoard logs into the run folder")
    add("--wandb", "also log to Weights & Biases")
    return training
