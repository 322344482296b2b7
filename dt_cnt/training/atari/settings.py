"""Atari's settings. Each algorithm has its presets, and a game may have a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.settings.rl import ALIASES, RlSettings


class AtariSettings(RlSettings):
    game: str | None = None


SCHEMA = AtariSettings
# These belong to no arm of a report.
OF_THE_DATA = "game", "data.transitions", "data.seed", "data.recording"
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
    from dt_cnt.training import recipes

    game_file = CONFIGS / f"{game}.toml"
    tuned = [read_config(game_file)] if game_file.exists() else []
    return recipes.resolve(AtariSettings, "atari", preset, tuned, chosen | {"game": game})
