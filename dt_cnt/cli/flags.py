"""The parser, and the kinds of value that several commands take."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from dt_cnt import tasks
from dt_cnt.cli.outcome import Outcome
from dt_cnt.cnt.recipe import MAX_SAMPLE_STEPS, METHODS
from dt_cnt.errors import UserError, suggestion
from dt_cnt.settings.algorithms import ALGORITHMS


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            advice = suggestion(unknown[0].partition("=")[0], self._option_string_actions)
            raise UserError(
                f"Unknown argument {unknown[0]}.{advice or f' See {self.prog} --help.'}"
            )
        return parsed, unknown


def whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\s*\d+([,_]\d{3})*\s*", text[:40]) or len(text) > 40:
            raise argparse.ArgumentTypeError(f"expected a whole number from {low}, not {text!r}")
        value = int(re.sub("[,_]", "", text))
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"expected {low} to {high:,}, not {value:,}")
        return value

    return parse


def number(low: float = -1e30, high: float = 1e30) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            within = f" from {low:g} to {high:g}" if low > -1e30 else ""
            raise argparse.ArgumentTypeError(f"expected a number{within}, not {text!r}")
        return value

    return parse


def path(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a path, not an empty word")
    return Path(text).expanduser()


def span(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise argparse.ArgumentTypeError(f"expected a range such as 0-49, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


SEED = whole(0, 2**32 - 1)
COUNT = whole(1, 10**9)
SAMPLE_STEPS = whole(1, MAX_SAMPLE_STEPS)
TRANSITIONS = whole(1, 100_000_000)


def add_training_flags(parser: argparse.ArgumentParser, task: str) -> None:
    parser.set_defaults(command=lambda args: train(task, args))
    add = parser.add_argument
    add("--cnt", action="store_true", default=None, help="short for --method cnt")
    add("--method", choices=METHODS, help="default: baseline")
    add("--noise", choices=["gaussian", "laplace"], help="default: gaussian")
    presets = ["quick", "paper", "demos"] if task == "gym" else ["quick", "paper"]
    add("--preset", choices=presets, help="minutes on a laptop, or the paper's recipe")
    add("--config", type=path, metavar="FILE.toml", help="settings; flags override them")
    add_set_flag(parser, "section.key=value")
    add("--steps", type=COUNT, metavar="N", help="number of updates")
    add("--batch-size", type=COUNT, metavar="N")
    add("--seed", type=SEED, metavar="N", help="seeds the training, never the data (default: 0)")
    add("--checkpoint-every", type=COUNT, metavar="N", help="updates (default: once a minute)")
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--optimiser", metavar="MODULE:FACTORY", help="your own")
    add("--loss", metavar="MODULE:FACTORY", help="your own")
    add("--init-from", metavar="RUN", help="start a new run from that one's weights")
    add("--keep-every", type=COUNT, metavar="N", help="keep a model every N updates")
    add("--tensorboard", action="store_true", default=None, help="also log for TensorBoard")
    add("--name", metavar="TEXT", help="the run's label in reports")
    add("--wandb", action="store_true", default=None, help="also log to Weights & Biases")
    add("--out", type=path, metavar="DIR", help="the run folder; an existing run is resumed")


def add_rl_flags(parser: argparse.ArgumentParser, task: str) -> None:
    add = parser.add_argument
    add("--transitions", type=TRANSITIONS, metavar="N", help="how many steps of data")
    add("--data-seed", type=SEED, metavar="N", help="picks the data (default: 0)")
    usual = "fqi for a table of logs, else dt" if task == "gym" else "dt"
    add("--policy", help=f"{', '.join(ALGORITHMS)} or your own as MODULE:CLASS (default: {usual})")
    add("--model", metavar="MODULE:FACTORY", help="transformer, mlp or your own")
    add(
        "--critic", action="store_true", default=None, help="improve on the data by a learned value"
    )
    add("--chunk", type=COUNT, metavar="H", help="predict the next H actions")
    add("--execute", type=COUNT, metavar="N", help="of those, carry out N (default: up to half)")
    add("--score", choices=["sum", "max"], help="of an episode's rewards (default: sum)")
    add("--train-episodes", type=COUNT, metavar="N", help="that --seed draws; holds out the rest")
    add("--encoder", metavar="MODULE:FACTORY", help="your own")
    add("--top-fraction", type=number(0, 1), metavar="X", help="train on the best episodes")
    add("--eval-episodes", type=whole(0, 10_000), metavar="N", help="0 skips play")
    add("--eval-every", type=COUNT, metavar="N", help="updates (default: only at the end)")
    add("--eval-targets", type=number(), nargs="+", metavar="X", help="target returns")
    add_training_flags(parser, task)


def add_columns(parser: argparse.ArgumentParser) -> None:
    options: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "ROLE=NAMES"}
    parser.add_argument(
        "--columns",
        **options,
        help="say what the data's columns hold, as in observation=state,goal* action=price",
    )


def add_own_parts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="MODULE:FACTORY", help="the one that the run was trained with")
    add("--encoder", metavar="MODULE:FACTORY", help="likewise")
    add("--policy", metavar="MODULE:CLASS", help="likewise")


def add_agent_flags(parser: argparse.ArgumentParser) -> None:
    """Add those that pick a trained agent, and how it chooses its actions."""
    add = parser.add_argument
    add("run", nargs="?", type=path, metavar="RUN", help="default: the latest under ./runs")
    add("--update", type=COUNT, metavar="N", help="a model that --keep-every kept")
    add_own_parts(parser)
    add("--protocol", choices=["data", "published"], help="default: the run's own")
    add(
        "--temperature",
        type=number(0, 1e6),
        metavar="X",
        help="0 is greedy, but for eval.epsilon (default: the run's)",
    )
    add("--sample-steps", type=SAMPLE_STEPS, metavar="N", help="denoise a continuous action")
    add("--execute", type=COUNT, metavar="N", help="actions of a chunk to carry out")


def train(task: str, args: argparse.Namespace) -> Outcome:
    """Train with the settings of --config, of each --set and of the other flags, in that order."""
    from dt_cnt.config import parse_assignment

    settings = tasks.settings_of(task)
    given = {name: value for name, value in vars(args).items() if value is not None}
    del given["command"]
    if "env_args" in given:
        given["env_args"] = env_args(given["env_args"])
    overlays = [settings.read_config(given.pop("config"))] if args.config else []
    overlays += [settings.normalise(parse_assignment(text)) for text in given.pop("set")]
    overlays.append(settings.normalise(given))

    from dt_cnt.engine import life_cycle

    life_cycle.train(tasks.spec_of(task), overlays)
    return Outcome()


def add_set_flag(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar=metavar, help="any setting"
    )


def add_env_args(parser: argparse.ArgumentParser) -> None:
    options: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "KEY=VALUE"}
    parser.add_argument("--env-args", **options, help="keywords for gymnasium.make")


def env_args(texts: list[str] | None) -> dict[str, Any]:
    from dt_cnt.config import parse_value

    pairs = [[part.strip() for part in text.partition("=")] for text in texts or ()]
    for key, equals, value in pairs:
        if not (key.isidentifier() and equals and value):
            raise UserError(
                f"--env-args takes KEY=VALUE, such as g=9.81, not {key + equals + value!r}."
            )
    return {key: parse_value(value) for key, _, value in pairs}
