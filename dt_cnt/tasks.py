"""The kinds of training run, by name, for code that handles them all: studies and reports."""

from types import ModuleType
from typing import Any

from dt_cnt.envs.atari import settings as atari_settings
from dt_cnt.envs.gym import settings as gym_settings
from dt_cnt.vision import settings as vision_settings

# Each module has SCHEMA, ALIASES, OF_THE_DATA, `normalise` and `read_config`, and needs no torch.
TASKS = {"atari": atari_settings, "gym": gym_settings, "vision": vision_settings}


def settings_of(task: str) -> ModuleType:
    return TASKS[task]


def spec_of(task: str) -> Any:
    """Return the `TaskSpec` that engine/life_cycle.py trains with. This imports torch."""
    from dt_cnt.training.task import ATARI_TASK, GYM_TASK
    from dt_cnt.vision.train import TASK_SPEC

    return {"atari": ATARI_TASK, "gym": GYM_TASK, "vision": TASK_SPEC}[task]
