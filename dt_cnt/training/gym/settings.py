"""This package goes once its last importers use envs/gym/settings.py and resolver.py."""

from dt_cnt.config import Overlay
from dt_cnt.envs.gym.settings import GymSettings, normalise  # noqa: F401


def resolve(env: str | None, preset: str, user: Overlay) -> GymSettings:
    from dt_cnt.training.resolver import apply_preset

    return apply_preset(GymSettings, preset, user | {"env": env})[0]
