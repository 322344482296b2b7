"""Offline reinforcement learning with Decision Transformers and Conditioning on Noisy Targets.

The names in `__all__` are the public interface. Everything in the submodules is private.
"""

import lazy_loader

__version__ = "0.4.0"

# Imported on first use: torch takes seconds to load, and a GPU node may lack the emulator.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "algos.base": ["Algorithm"],
        "models.critics": ["Critics", "follow", "frozen_copy", "state_network"],
        "algos.dt": ["DecisionTransformer"],
        "cnt.adapter": ["add_cnt", "fold"],
        "cnt.embedding": ["HintEmbedding"],
        "cnt.noise": ["corrupt"],
        "cnt.norms": [
            "ConditionalBatchNorm",
            "ConditionalGroupNorm",
            "ConditionalLayerNorm",
            "ConditionalScaleShift",
        ],
        "cnt.sampling": ["sample"],
        "data.episode": ["Episode"],
        "data.recordings": ["write_store"],
        "data.store": ["open_store"],
        "data.windows": ["Windows"],
        "errors": ["DivergedError", "UserError"],
        "training.task": ["train_atari", "train_gym"],
        "evaluation.estimation.command": ["estimate"],
        "evaluation.scoring": ["evaluate"],
        "evaluation.policy": ["load_policy"],
        "evaluation.eval_config": ["make_env"],
        "vision.classifier": ["load_classifier"],
        "vision.train": ["train_vision"],
    },
)
