"""The settings of train-gym, and how they are read from flags, files and Python calls."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.settings.common import Args
from dt_cnt.settings.rl import RlSettings


class GymSettings(RlSettings):
    family = "gym"
    data_keys = "env", "data.transitions", "data.seed"

    # The preset: `quick` takes minutes on a CPU, `paper` is the published recipe, and `demos` is
    # for copying demonstrations. If unset, it is `demos` for data with cameras or without rewards,
    # and otherwise `quick`.
    preset: Literal["quick", "paper", "demos"] | None = None  # type: ignore[assignment]
    # The environment's Gymnasium id. MODULE:ID imports the module first. If unset, it is the
    # environment that the data names, if any.
    env: str | None = Field(default=None, min_length=1)
    env_args: Args = {}  # The keyword arguments for `gymnasium.make`.

    @classmethod
    def normalise(cls, given: Mapping[str, Any], where: str = "") -> Overlay:
        """Here `columns` may also be a mapping from roles to names."""
        flat = config.flatten(given)
        for key in [key for key in flat if key.startswith("columns.")]:
            role, names = key.removeprefix("columns."), flat.pop(key)
            names = names if isinstance(names, str) else ",".join(names)
            flat["columns"] = [*flat.get("columns", ()), f"{role}={names}"]
        return super().normalise(flat, where)
