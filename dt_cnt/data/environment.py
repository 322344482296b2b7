"""What data says of the Gymnasium environment that it was recorded in. Nothing is imported."""

import json
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import Field, JsonValue

from dt_cnt.config import build
from dt_cnt.settings.common import Section

# Gymnasium's wrappers that their arguments describe in full. The others take a function, or keep
# statistics that no file has.
REPEATABLE = {
    *("ClipAction", "DiscretizeAction", "RepeatAction", "RescaleAction", "StickyAction"),
    *("AddRenderObservation", "DelayObservation", "DiscretizeObservation", "DtypeObservation"),
    *("FilterObservation", "FlattenObservation", "FrameStackObservation", "GrayscaleObservation"),
    *("MaxAndSkipObservation", "RescaleObservation", "ReshapeObservation", "ResizeObservation"),
    *("TimeAwareObservation", "AtariPreprocessing", "ClipReward", "TimeLimit"),
}
WATCHERS = {  # they change no step
    *("DataCollector", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"),
    *("HumanRendering", "OrderEnforcing", "PassiveEnvChecker"),
}
# Gymnasium's tasks that end only when their time is up.
ENDLESS = {"Pendulum", "HalfCheetah", "Swimmer", "Reacher", "Pusher", "HumanoidStandup"}
ENDLESS |= {f"dt_cnt/Maze2D-{name}" for name in ("umaze", "medium", "large")}


class Wrapper(Section):
    name: str
    options: dict[str, JsonValue] | None = None  # None: it cannot be made again


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    raise TypeError(value)


def _wrapper(name: str, entry_point: str, kwargs: Mapping[str, Any] | None) -> Wrapper:
    if name not in REPEATABLE or not entry_point.startswith("gymnasium.wrappers"):
        return Wrapper(name=name)
    try:
        return Wrapper(name=name, options=json.loads(json.dumps(kwargs, default=_as_json)))
    except TypeError:
        return Wrapper(name=name)


def bare(name: str) -> str:
    """Return `package:Task-v0` without its module."""
    return name.rpartition(":")[2]


def family(name: str) -> str:
    """Return it without its version too."""
    return re.sub(r"-v\d+$", "", bare(name))


class Environment(Section):
    """How to make one with Gymnasium. Only --env can name a module to import."""

    id: str
    options: dict[str, JsonValue] = {}
    max_steps: int | None = Field(default=None, ge=1)  # of the environment inside the wrappers
    wrappers: tuple[Wrapper, ...] = ()  # the innermost first
    entry_point: str | None = None  # for Minari's sake: dt-cnt never imports it
    requirements: tuple[str, ...] = ()  # the packages that it was recorded with

    @classmethod
    def of_spec(cls, spec: Mapping[str, Any], requirements: Any = ()) -> Self:
        """Read the fields of Gymnasium's EnvSpec."""
        listed = (
            w if isinstance(w, dict) else vars(w) for w in spec.get("additional_wrappers", ())
        )
        wrappers = [_wrapper(w["name"], w.get("entry_point", ""), w.get("kwargs")) for w in listed]
        entry_point = spec.get("entry_point")
        if isinstance(entry_point, type):
            entry_point = f"{entry_point.__module__}:{entry_point.__qualname__}"
        options = {k: v for k, v in (spec.get("kwargs") or {}).items() if k != "render_mode"}
        fields = {
            "id": spec["id"],
            "options": {k: list(v) if isinstance(v, tuple) else v for k, v in options.items()},
            "max_steps": spec.get("max_episode_steps"),
            "wrappers": [wrapper for wrapper in wrappers if wrapper.name not in WATCHERS],
            "entry_point": entry_point if isinstance(entry_point, str) else None,
            "requirements": requirements,
        }
        return build(cls, fields)

    @property
    def endless(self) -> bool:
        return family(self.id) in ENDLESS

    @property
    def episode_steps(self) -> int | None:
        """The most steps that an agent takes in an episode. A wrapper may join several in one."""
        steps = self.max_steps
        for options in filter(None, (wrapper.options for wrapper in self.wrappers)):
            for key, value in options.items():
                if isinstance(value, int) and value > 0:
                    if key == "max_episode_steps":
                        steps = min(steps or value, value)
                    elif steps and key in ("num_repeats", "skip", "frame_skip"):
                        steps = -(-steps // value)
        return steps

    def same_task(self, other: "Environment | None") -> bool:
        """Say whether a score in one stands for a score in the other."""
        if other is None or bare(self.id) != bare(other.id):
            return False
        rules = {"options", "max_steps", "wrappers"}
        return self.model_dump(include=rules) == other.model_dump(include=rules)
