"""A Gymnasium environment as data describes it. This module does not import Gymnasium."""

import json
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import Field, JsonValue

from dt_cnt.config import build
from dt_cnt.settings.common import Section

# Gymnasium's wrappers that can be rebuilt from their arguments. The others take a function, or keep
# running statistics that no file stores.
REPRODUCIBLE_WRAPPERS = {
    *("ClipAction", "DiscretizeAction", "RepeatAction", "RescaleAction", "StickyAction"),
    *("AddRenderObservation", "DelayObservation", "DiscretizeObservation", "DtypeObservation"),
    *("FilterObservation", "FlattenObservation", "FrameStackObservation", "GrayscaleObservation"),
    *("MaxAndSkipObservation", "RescaleObservation", "ReshapeObservation", "ResizeObservation"),
    *("TimeAwareObservation", "AtariPreprocessing", "ClipReward", "TimeLimit"),
}
PASSIVE_WRAPPERS = {  # these change no observation, action or reward
    *("DataCollector", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"),
    *("HumanRendering", "OrderEnforcing", "PassiveEnvChecker"),
}
# Tasks that never terminate, and end only at their time limit.
ENDLESS = {"Pendulum", "HalfCheetah", "Swimmer", "Reacher", "Pusher", "HumanoidStandup"}
ENDLESS |= {f"dt_cnt/Maze2D-{name}" for name in ("umaze", "medium", "large")}


class Wrapper(Section):
    name: str
    options: dict[str, JsonValue] | None = None  # None if the wrapper cannot be rebuilt


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    raise TypeError(value)


def _wrapper(name: str, entry_point: str, kwargs: Mapping[str, Any] | None) -> Wrapper:
    if name not in REPRODUCIBLE_WRAPPERS or not entry_point.startswith("gymnasium.wrappers"):
        return Wrapper(name=name)
    try:
        return Wrapper(name=name, options=json.loads(json.dumps(kwargs, default=_as_json)))
    except TypeError:
        return Wrapper(name=name)


def without_module(name: str) -> str:
    """Return an environment's id without its module: `package:Task-v0` gives `Task-v0`."""
    return name.rpartition(":")[2]


def without_version(name: str) -> str:
    """Return an environment's id without its module and version: `package:Task-v0` gives `Task`."""
    return re.sub(r"-v\d+$", "", without_module(name))


class Environment(Section):
    """The arguments with which Gymnasium can rebuild an environment."""

    id: str
    options: dict[str, JsonValue] = {}
    max_steps: int | None = Field(default=None, ge=1)  # of the environment inside the wrappers
    wrappers: tuple[Wrapper, ...] = ()  # the innermost first
    entry_point: str | None = None  # kept for exports to Minari. dt-cnt never imports it
    requirements: tuple[str, ...] = ()  # the packages that it was recorded with

    @classmethod
    def of_spec(cls, spec: Mapping[str, Any], requirements: Any = ()) -> Self:
        """Build one from the fields of Gymnasium's EnvSpec."""
        given = spec.get("additional_wrappers", ())
        listed = (wrapper if isinstance(wrapper, dict) else vars(wrapper) for wrapper in given)
        wrappers = [_wrapper(w["name"], w.get("entry_point", ""), w.get("kwargs")) for w in listed]
        entry_point = spec.get("entry_point")
        if isinstance(entry_point, type):
            entry_point = f"{entry_point.__module__}:{entry_point.__qualname__}"
        options = {k: v for k, v in (spec.get("kwargs") or {}).items() if k != "render_mode"}
        fields = {
            "id": spec["id"],
            "options": {k: list(v) if isinstance(v, tuple) else v for k, v in options.items()},
            "max_steps": spec.get("max_episode_steps"),
            "wrappers": [wrapper for wrapper in wrappers if wrapper.name not in PASSIVE_WRAPPERS],
            "entry_point": entry_point if isinstance(entry_point, str) else None,
            "requirements": requirements,
        }
        return build(cls, fields)

    @property
    def endless(self) -> bool:
        return without_version(self.id) in ENDLESS

    @property
    def episode_steps(self) -> int | None:
        """The limit on an episode in the agent's steps, each of which may be several inner ones."""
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
        """Return whether the two are the same task, so that their scores can be compared."""
        if other is None or without_module(self.id) != without_module(other.id):
            return False
        rules = {"options", "max_steps", "wrappers"}
        return self.model_dump(include=rules) == other.model_dump(include=rules)
