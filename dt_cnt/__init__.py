"""Decision Transformers on Atari, with Conditioning on Noisy Targets.

The names in `__all__` are the public interface. Everything in the submodules is private.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Imported on first use: torch takes seconds to load, and a GPU node may lack the emulator.
_HOMES = {
    "ConditionalBatchNorm": "cnt.norms",
    "ConditionalGroupNorm": "cnt.norms",
    "ConditionalLayerNorm": "cnt.norms",
    "ConditionalScaleShift": "cnt.norms",
    "DecisionTransformer": "algos.dt",
    "DivergedError": "errors",
    "Episode": "data.episode",
    "HintEmbedding": "cnt.embedding",
    "UserError": "errors",
    "Windows": "data.windows",
    "add_cnt": "cnt.adapter",
    "corrupt": "cnt.noise",
    "evaluate": "rl.evaluation",
    "fold": "cnt.adapter",
    "load_classifier": "vision.classifier",
    "load_policy": "rl.policy",
    "make_env": "rl.rules",
    "open_store": "data.store",
    "sample": "cnt.sampling",
    "train_atari": "rl.atari.train",
    "train_gym": "rl.gym.train",
    "train_vision": "vision.train",
    "write_store": "data.writer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dt_cnt' has no attribute {name!r}")
    return getattr(import_module(f"dt_cnt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
