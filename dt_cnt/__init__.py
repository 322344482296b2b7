"""Decision Transformers on Atari, with Conditioning on Noisy Targets.

The names in `__all__` are the public interface. Everything in the submodules is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dt_cnt.atari.policy import load_policy
    from dt_cnt.atari.rollout import make_env
    from dt_cnt.atari.train import train_atari
    from dt_cnt.atari.windows import Windows
    from dt_cnt.cnt.adapter import add_cnt, fold
    from dt_cnt.cnt.embedding import HintEmbedding
    from dt_cnt.cnt.noise import corrupt
    from dt_cnt.cnt.norms import (
        ConditionalBatchNorm,
        ConditionalGroupNorm,
        ConditionalLayerNorm,
        ConditionalScaleShift,
    )
    from dt_cnt.data.episode import Episode
    from dt_cnt.data.store import open_store
    from dt_cnt.data.writer import write_store
    from dt_cnt.errors import DivergedError, UserError
    from dt_cnt.vision.classifier import load_classifier
    from dt_cnt.vision.train import train_vision

__all__ = [
    "ConditionalBatchNorm",
    "ConditionalGroupNorm",
    "ConditionalLayerNorm",
    "ConditionalScaleShift",
    "DivergedError",
    "Episode",
    "HintEmbedding",
    "UserError",
    "Windows",
    "add_cnt",
    "corrupt",
    "fold",
    "load_classifier",
    "load_policy",
    "make_env",
    "open_store",
    "train_atari",
    "train_vision",
    "write_store",
]

# Imported on first use: torch takes seconds to load, and a GPU node may lack the emulator.
_HOMES = {
    "ConditionalBatchNorm": "cnt.norms",
    "ConditionalGroupNorm": "cnt.norms",
    "ConditionalLayerNorm": "cnt.norms",
    "ConditionalScaleShift": "cnt.norms",
    "DivergedError": "errors",
    "Episode": "data.episode",
    "HintEmbedding": "cnt.embedding",
    "UserError": "errors",
    "Windows": "atari.windows",
    "add_cnt": "cnt.adapter",
    "corrupt": "cnt.noise",
    "fold": "cnt.adapter",
    "load_classifier": "vision.classifier",
    "load_policy": "atari.policy",
    "make_env": "atari.rollout",
    "open_store": "data.store",
    "train_atari": "atari.train",
    "train_vision": "vision.train",
    "write_store": "data.writer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dt_cnt' has no attribute {name!r}")
    return getattr(import_module(f"dt_cnt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
