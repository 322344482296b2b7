"""The parser, and the flags and types of value that several commands share."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from dt_cnt import hub
from dt_cnt.cnt.recipe import MAX_SAMPLE_STEPS
from dt_cnt.errors import UserError, suggestion

Add = Callable[..., None]  # see `group`
REPEATED: dict[str, Any] = {"action": "extend", "nargs": "+"}  # --flag A B, or --flag A --flag B


class Outcome(NamedTuple):
    """What a command returns for printing."""

    text: str = ""
    content: dict[str, Any] | None = None  # printed instead, with --json
    exit_code: int = 0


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


def run_name(text: str) -> str | Path:
    return text if hub.is_remote(text) else path(text)


def span(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise argparse.ArgumentTypeError(f"expected a range such as 0-49, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


SEED = whole(0, 2**32 - 1)
COUNT = whole(1, 10**9)
SAMPLE_STEPS = whole(1, MAX_SAMPLE_STEPS)
TRANSITIONS = whole(1, 100_000_000)


# Help texts that several commands use, each with its own default.
EXECUTE = "carry out N actions of each predicted chunk before predicting again"
DENOISE = "sample each continuous action in N denoising steps, for a model trained with --cnt"
SCORE = "score an episode by the sum of its rewards, or by the largest one"
TARGETS = "the returns to ask the policy for (default: the run's default target return)"


def group(parser: argparse.ArgumentParser, title: str, about: str | None = None) -> Add:
    """Return `add(flag, help, metavar, **options)`, which adds a flag under this title in --help.

    A flag that has no metavar, type or choices is a switch, and is None unless it is given.
    """
    section = parser.add_argument_group(title, about)

    def add(flag: str, help: str, metavar: str | None = None, **options: Any) -> None:
        if metavar or "type" in options:
            options["metavar"] = metavar or "N"
        elif "choices" not in options:
            options = {"action": "store_true", "default": None} | options
        section.add_argument(flag, help=help, **options)

    return add


def add_device(add: Add, default: str | None = "auto") -> None:
    about = "cpu, cuda, cuda:N, or auto, which takes a GPU if there is one (default: auto)"
    add("--device", about, "DEVICE", default=default)


def add_json(add: Add) -> None:
    add("--json", "print only JSON on standard output")


def add_set(add: Add, help: str) -> None:
    add("--set", help, "KEY=VALUE", **REPEATED, default=[])


def add_camera_size(add: Add) -> None:
    size = "shrink LeRobot's cameras to N pixels on the longer side (default: 96)"
    add("--camera-size", size, type=whole(8, 1024))


def add_columns(add: Add) -> None:
    about = (
        "say which columns hold the observation, action, reward and so on, as in "
        "observation=state,goal* action=price (default: go by the columns' names; `estimate` "
        "takes this only with --data, and reuses the run's columns where it can)"
    )
    add("--columns", about, "ROLE=NAMES", **REPEATED)


def add_env(add: Add, default: str) -> None:
    about = "a Gymnasium environment; MODULE:ID imports your module first"
    add("--env", f"{about} (default: {default})", "ID")
    add_env_args(add)


def add_env_args(add: Add) -> None:
    add("--env-args", "pass these keyword arguments to gymnasium.make", "KEY=VALUE", **REPEATED)


def add_plugins(parser: argparse.ArgumentParser) -> None:
    about = "If you trained with your own model, encoder or algorithm, pass the same flag here."
    add = group(parser, "plugins", about)
    add("--model", "the model that the run was trained with", "MODULE:FACTORY")
    add("--encoder", "the encoder that the run was trained with", "MODULE:FACTORY")
    add("--policy", "the algorithm that the run was trained with", "MODULE:CLASS")


def add_agent_flags(parser: argparse.ArgumentParser) -> Add:
    """Add the flags that pick a trained agent and say how it acts. Return their group's `add`."""
    add = group(parser, "agent")
    run = "a run folder, a model file or hf://USER/NAME (default: the latest run under ./runs)"
    add("run", run, "RUN", type=run_name, nargs="?")
    kept = "use the model that --keep-every kept at update N (default: the latest model)"
    add("--update", kept, type=COUNT)
    protocol = (
        "on Atari, `data` uses the emulator settings that the data was recorded with, and "
        "`published` uses the Decision Transformer paper's (default: the run's)"
    )
    add("--protocol", protocol, choices=["data", "published"])
    temperature = (
        "sample actions at this temperature; 0 is greedy, except for the random actions of the "
        "run's eval.epsilon (default: the run's)"
    )
    add("--temperature", temperature, "X", type=number(0, 1e6))
    add("--sample-steps", f"{DENOISE} (default: the run's)", type=SAMPLE_STEPS)
    add("--execute", f"{EXECUTE} (default: the run's)", type=COUNT)
    return add


def env_args(texts: list[str] | None) -> dict[str, Any]:
    pairs = [[part.strip() for part in text.partition("=")] for text in texts or ()]
    for key, equals, value in pairs:
        if not (key.isidentifier() and equals and value):
            raise UserError(
                f"--env-args takes KEY=VALUE, such as g=9.81, not {key + equals + value!r}."
            )

    from dt_cnt.config import parse_value

    return {key: parse_value(value) for key, _, value in pairs}
