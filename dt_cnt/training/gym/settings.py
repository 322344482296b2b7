"""The settings of any Gymnasium task. Each algorithm has its presets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.environment import family
from dt_cnt.settings.algorithms import IMITATION
from dt_cnt.settings.common import Args
from dt_cnt.settings.rl import ALIASES, RlSettings


class GymSettings(RlSettings):
    preset: Literal["quick", "paper", "demos"] | None = None  # type: ignore[assignment]
    env: str | None = Field(default=None, min_length=1)  # unset: the one that the data names
    env_args: Args = {}  # keywords for gymnasium.make


SCHEMA = GymSettings
OF_THE_DATA = "env", "data.transitions", "data.seed"  # so they belong to no arm of a report
OF_IMITATION = {
    *("data.top_fraction", "train.init_from"),
    *(f"eval.{key}" for key in ("targets", "target_quantile", "expected_target", "clamp_target")),
    *(f"eval.{key}" for key in ("sharpen", "sample_steps", "execute")),
}
# What suits the transformer on single tasks. A name without a version stands for all.
ENVS: dict[str, Overlay] = {
    # The data's weaker players blur the policy, and a few stray pushes drop the pole.
    "CartPole-v1": {"quick.train.steps": 1000, "quick.eval.temperature": 0.5},
    "Pendulum-v1": {"quick.train.steps": 2000},
    "dt_cnt/Obstacle-v0": {
        "quick.train.steps": 2000,
        "quick.model.context": 1,
        "eval.episodes": 100,
    },
    # The Decision Transformer's targets.
    "HalfCheetah": {"paper.eval.targets": (12_000, 6000)},
    "Hopper": {"paper.eval.targets": (3600, 1800)},
    "Walker2d": {"paper.eval.targets": (5000, 2500)},
}


def for_logs(chosen: Overlay) -> Overlay:
    """Return the defaults of a table that has rewards and no environment.

    That is FQI, unless the user has set something that it lacks and the transformer has.
    """
    sections = ("model.", "cnt.", "loss.")
    keys = chosen.keys() - {"model.width"}
    if not any(key in OF_IMITATION or key.startswith(sections) for key in keys):
        return {"model.policy": "fqi"}
    asks = (
        chosen.get("model.policy", "dt") in ("dt", "chunked-dt")
        and "eval.target_quantile" not in chosen
    )
    return {"eval.expected_target": True} if asks else {}


def normalise(given: Mapping[str, Any], where: str = "") -> Overlay:
    """`data` may be several paths, and `columns` a mapping from roles."""
    flat = config.flatten(given)
    if flat.get("data") is not None:
        paths = flat["data"] if isinstance(flat["data"], list | tuple) else [flat["data"]]
        flat |= {"data": next(iter(paths), ""), "data.more": list(map(str, paths[1:]))}
    for key in [key for key in flat if key.startswith("columns.")]:
        names = flat.pop(key)
        text = f"{key.partition('.')[2]}={names if isinstance(names, str) else ','.join(names)}"
        flat["columns"] = [*flat.get("columns", ()), text]
    return config.normalise(GymSettings, flat, ALIASES, where)


def read_config(path: Path) -> Overlay:
    return normalise(config.read_toml(path), f" in {path}")


def build(overlay: Overlay) -> GymSettings:
    return config.build(GymSettings, overlay, ALIASES)


def resolve(env: str | None, preset: str, chosen: Overlay) -> GymSettings:
    from dt_cnt.training import recipes

    tuned = ENVS.get(env or "", ENVS.get(family(env or ""), {})) | {"policies": IMITATION}
    return recipes.resolve(GymSettings, "gym", preset, [tuned], chosen | {"env": env})
