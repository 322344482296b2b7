"""The settings of train-atari, and how they are read from flags, files and Python calls."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dt_cnt.config import Overlay
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.settings.rl import RlSettings

_PACKAGE = Path(__file__).parents[2]
# An installed wheel has this folder inside the package, and a checkout has it beside the package.
CONFIGS = next(
    p for p in (_PACKAGE / "atari_configs", _PACKAGE.parent / "atari_configs") if p.is_dir()
)


class AtariSettings(RlSettings):
    family = "atari"
    data_keys = "game", "data.transitions", "data.seed", "data.recording"

    # The game, such as Breakout. If unset, it is the game that the data names.
    game: str | None = None

    @classmethod
    def normalise(cls, given: Mapping[str, Any], where: str = "") -> Overlay:
        overlay = super().normalise(given, where)
        if overlay.get("game") is not None:
            overlay["game"] = canonical_game(str(overlay["game"]))
        return overlay

    @classmethod
    def read(cls, source: Mapping[str, Any] | str | Path) -> Overlay:
        """A bare file name that is not in the working folder may name a file in atari_configs/."""
        if isinstance(source, str | Path) and not Path(source).exists():
            source = {file.name: file for file in CONFIGS.iterdir()}.get(str(source), source)
        return super().read(source)
