"""The kinds of training run, by name, for code that handles them all: studies and reports."""

from typing import Any

from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.envs.gym.settings import GymSettings
from dt_cnt.settings.common import RunSettings
from dt_cnt.vision.settings import VisionSettings

TASKS: dict[str, type[RunSettings]] = {
    schema.family: schema for schema in (AtariSettings, GymSettings, VisionSettings)
}


def spec_of(task: str) -> Any:
    """Return the `TaskSpec` that engine/life_cycle.py trains with. This imports torch."""
    from dt_cnt.training.task import ATARI_TASK, GYM_TASK
    from dt_cnt.vision.train import TASK_SPEC

    return {"atari": ATARI_TASK, "gym": GYM_TASK, "vision": TASK_SPEC}[task]
