"""Atari's settings and presets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.rl.settings import ALIASES, RlSettings


class AtariSettings(RlSettings):
    game: str | None = None


SCHEMA = AtariSettings
# These belong to no arm of a report.
OF_THE_DATA = "game", "data.transitions", "data.seed", "data.recording"
PRESETS: dict[str, Overlay] = {
    "paper": {},
    "quick": {
        "data.holdout": 0.05,
        "model.context": 8,
        "model.width": 64,
        "model.layers": 2,
        "model.heads": 4,
        "model.channels": (16, 32, 32),
        "model.dropout": 0.0,
        "model.frames": "standardised",
        "model.returns": "log",
        "model.timesteps": False,
        "cnt.width": 16,
        "cnt.scale": 0.2,
        "optim.lr": 1.5e-3,
        "optim.warmup_targets": 25_600,
        "optim.decay_span": 1.0,
        "optim.floor": 0.02,
        "train.steps": 6000,
        "train.batch_size": 16,
        "eval.protocol": "data",
        "eval.clamp_target": True,
    },
}
CQL: Overlay = {
    "model.layers": 1,  # of `model.width` units, after the convolutions
    "optim.weight_decay": 0.0,
    "optim.betas": (0.9, 0.999),
    "eval.temperature": 0.0,
    # As d3rlpy runs it on 1% of DQN replay.
    "paper.model.context": 1,
    "paper.model.width": 512,
    "paper.optim.lr": 5e-5,
    "paper.optim.eps": 0.01 / 32,
    "paper.optim.grad_clip": None,
    "paper.optim.warmup_targets": 0,
    "paper.optim.floor": 1.0,
    "paper.eval.epsilon": 0.001,
    "paper.train.batch_size": 32,
    "paper.train.steps": 12_500_000,
    "quick.model.width": 128,
    "quick.model.frames": "standardised",
    "quick.optim.lr": 1e-3,
    "quick.train.batch_size": 12,  # so that an update costs about what the transformer's does
    "quick.eval.epsilon": 0.01,  # with less, Breakout stalls for minutes before a serve
    "quick.cql.alpha": 1.0,
    "quick.cql.quantiles": 1,
    "quick.cql.horizon": 1,
    "quick.cql.target_period": 100,
}
BUILTIN_TRANSITIONS = {"quick": 100_000, "paper": 500_000}
_PACKAGE = Path(__file__).parents[2]
# The wheel carries the folder inside the package; a checkout has it at the top.
CONFIGS = next(
    p for p in (_PACKAGE / "atari_configs", _PACKAGE.parent / "atari_configs") if p.is_dir()
)


def normalise(given: Mapping[str, Any], where: str = "") -> Overlay:
    overlay = config.normalise(AtariSettings, given, ALIASES, where)
    if overlay.get("game") is not None:
        overlay["game"] = canonical_game(str(overlay["game"]))
    return overlay


def read_config(path: Path) -> Overlay:
    if not path.exists() and (CONFIGS / path.name).is_file() and len(path.parts) == 1:
        path = CONFIGS / path.name
    return normalise(config.read_toml(path), f" in {path}")


def build(overlay: Overlay) -> AtariSettings:
    return config.build(AtariSettings, overlay, ALIASES)


def resolve(game: str, preset: str, chosen: Overlay) -> AtariSettings:
    """Apply the preset, then the game's file, then what the user chose."""
    game_file = CONFIGS / f"{game}.toml"
    game_overlay = config.merged([read_config(game_file)], preset) if game_file.exists() else {}
    method = config.method_overlay(chosen)
    cql = CQL if chosen.get("model.policy") == "cql" else {}
    overlays = [
        PRESETS[preset],
        game_overlay,
        cql,
        method,
        chosen,
        {"game": game, "preset": preset},
    ]
    return build(config.merged(overlays, preset))
