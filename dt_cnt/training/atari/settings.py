"""This package goes once its last importers use envs/atari/settings.py and resolver.py."""

from dt_cnt.config import Overlay
from dt_cnt.envs.atari.settings import CONFIGS, AtariSettings, normalise, read_config  # noqa: F401


def resolve(game: str, preset: str, user: Overlay) -> AtariSettings:
    from dt_cnt.training.resolver import apply_preset

    return apply_preset(AtariSettings, preset, user | {"game": game})[0]
