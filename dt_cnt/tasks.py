"""The one table of tasks. Each is a package with two modules.

`settings` has SCHEMA, ALIASES, OF_THE_DATA, `normalise` and `read_config`, and needs no torch.
`train` has KIND, which the life cycle takes.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

TASKS = {"atari": "dt_cnt.training.atari", "gym": "dt_cnt.training.gym", "vision": "dt_cnt.vision"}


def settings_of(task: str) -> ModuleType:
    return import_module(f"{TASKS[task]}.settings")


def spec_of(task: str) -> Any:
    return import_module(f"{TASKS[task]}.train").TASK_SPEC
