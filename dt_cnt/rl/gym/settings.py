"""The settings and presets of any Gymnasium task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.rl.settings import ALIASES, RlSettings


class GymSettings(RlSettings):
    env: str | None = Field(default=None, min_length=1)  # unset: the one that the data names


SCHEMA = GymSettings
OF_THE_DATA = "env", "data.transitions", "data.seed"  # so they belong to no arm of a report
PRESETS: dict[str, Overlay] = {
    # The Decision Transformer's on MuJoCo.
    "paper": {
        "model.context": 20,
        "model.layers": 3,
        "model.heads": 1,
        "model.activation": "relu",
        "model.tokens": "mujoco",
        "model.returns": "thousands",
        "model.squash": True,
        "optim.lr": 1e-4,
        "optim.betas": (0.9, 0.999),
        "optim.weight_decay": 1e-4,
        "optim.grad_clip": 0.25,
        "optim.warmup_targets": 10_000 * 64 * 20,
        "optim.floor": 1.0,
        "train.steps": 100_000,
        "train.batch_size": 64,
    },
    "quick": {
        "data.holdout": 0.05,
        "model.context": 4,
        "model.width": 64,
        "model.layers": 2,
        "model.heads": 2,
        "model.channels": (16, 32, 32),
        "model.dropout": 0.0,
        "model.returns": "standardised",
        "model.clock": "line",
        "cnt.width": 16,
        "optim.lr": 2e-3,
        "optim.weight_decay": 0.01,
        "optim.warmup_targets": 25_600,
        "optim.decay_span": 1.0,
        "optim.floor": 0.02,
        "train.steps": 3000,
        "train.batch_size": 64,
        "eval.clamp_target": True,
    },
}
BOTH: Overlay = {"cnt.scale": 0.2, "eval.protocol": "data"}
CQL: Overlay = {
    "model.context": 1,
    "model.layers": 2,
    "model.width": 256,
    "optim.lr": 5e-4,
    "optim.weight_decay": 0.0,
    "optim.warmup_targets": 0,
    "train.batch_size": 128,
    "cql.alpha": 1.0,
    "cql.quantiles": 1,
    "cql.clip_rewards": False,
    "cql.target_period": 100,
    "eval.temperature": 0.0,
}
# The built-in tasks need less.
ENVS: dict[str, Overlay] = {
    # The data's weaker players blur the policy, and a few stray pushes drop the pole.
    "CartPole-v1": {"quick.train.steps": 1000, "quick.eval.temperature": 0.5},
    "Pendulum-v1": {"quick.train.steps": 2000},
    "dt_cnt/Obstacle-v0": {
        "quick.train.steps": 2000,
        "quick.model.context": 1,
        "eval.episodes": 100,
    },
}


def normalise(given: Mapping[str, Any], where: str = "") -> Overlay:
    return config.normalise(GymSettings, given, ALIASES, where)


def read_config(path: Path) -> Overlay:
    return normalise(config.read_toml(path), f" in {path}")


def build(overlay: Overlay) -> GymSettings:
    return config.build(GymSettings, overlay, ALIASES)


def resolve(env: str | None, preset: str, chosen: Overlay) -> GymSettings:
    """Apply the preset, then what suits the environment and the method, then the user's choices."""
    cql = CQL if chosen.get("model.policy") == "cql" else {}
    recipe = [BOTH, PRESETS[preset], ENVS.get(env or "", {}), cql, config.method_overlay(chosen)]
    return build(config.merged([*recipe, chosen, {"env": env, "preset": preset}], preset))
