"""The settings of train-atari, and how they are read from flags, files and Python calls."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.settings.rl import ALIASES, RlSettings


class AtariSettings(RlSettings):
    family = "atari"

    # The game, such as Breakout. If unset, it is the game that the data names.
    game: str | None = None


SCHEMA = AtariSettings
# These settings choose the data, so a report does not treat them as part of a method.
OF_THE_DATA = "game", "data.transitions", "data.seed", "data.recording"
_PACKAGE = Path(__file__).parents[2]
# An installed wheel has this folder inside the package, and a checkout has it beside the package.
CONFIGS = next(
    p for p in (_PACKAGE / "atari_configs", _PACKAGE.parent / "atari_configs") if p.is_dir()
)


def normalise(given: Mapping[str, Any], where: str = "") -> Overlay:
    overlay = config.normalise(AtariSettings, given, ALIASES, where)
    if overlay.get("game") is not None:
        overlay["game"] = canonical_game(str(overlay["game"]))
    return overlay


def read_config(path: Path) -> Overlay:
    """A bare file name that is not in the working folder may name a file in atari_configs/."""
    if not path.exists() and (CONFIGS / path.name).is_file() and len(path.parts) == 1:
        path = CONFIGS / path.name
    return normalise(config.read_toml(path), f" in {path}")
