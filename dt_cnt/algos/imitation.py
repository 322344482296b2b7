"""Predicting the data's actions from a window of steps: `dt`, `bc`, and any model of one's own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dt_cnt.algos import leaks
from dt_cnt.algos.actor import Actor, PlayOptions
from dt_cnt.algos.base import Algorithm, Losses
from dt_cnt.algos.dt import DecisionTransformer
from dt_cnt.algos.window_actor import WindowActor, called
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Batch, Windows
from dt_cnt.errors import UserError


class Imitation(Algorithm):
    takes_hints = takes_models = True
    usual = {}  # the settings' own defaults are the Decision Transformer's on Atari
    presets = {
        "atari quick": {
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
        "gym": {"cnt.scale": 0.2, "eval.protocol": "data"},
        # The Decision Transformer's on MuJoCo.
        "gym paper": {
            "data.holdout": 0.0,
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
            "eval.episodes": 100,
        },
        "gym quick": {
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
        # For copying demonstrations.
        "gym demos": {
            "data.holdout": 0.05,
            "model.policy": "bc",
            "model.name": "mlp",
            "model.context": 1,
            "model.chunk": 16,
            "model.guess": True,
            "model.input_noise": 0.06,
            "model.layers": 6,
            "model.width": 128,
            "model.activation": "relu",
            "model.channels": (16, 32, 32),
            "model.dropout": 0.15,
            "model.returns": "standardised",
            "cnt.method": "cnt",
            "cnt.width": 32,
            "optim.lr": 2e-3,
            "optim.weight_decay": 0.05,
            "optim.warmup_targets": 200_000,
            "optim.decay_span": 1.0,
            "optim.floor": 0.0,
            "train.steps": 12_000,
            "train.batch_size": 128,
            "train.validate_every": 2000,
            "eval.sample_steps": None,
            "eval.clamp_target": True,
        },
    }

    def build(self) -> nn.Module:
        return DecisionTransformer(self.spec)

    @staticmethod
    def require_episodes(store: Store) -> None:
        if store.shuffled:
            raise UserError(
                f"The rows of {store.path} are shuffled: their next observations are not the rows "
                "that follow. A sequence model needs episodes; an algorithm with a critic does not."
            )

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> Windows:
        self.require_episodes(store)
        return Windows(store, self.spec.model.context, episodes, **options)

    def predict(self, model: nn.Module, batch: Batch, hint: Hint | None) -> tuple[Tensor, Tensor]:
        """Return the likeliest actions, and the losses (B, K)."""
        outputs = self.spec.masked(called(model, self.spec, *batch[:4], hint=hint), batch.states)
        losses = self.loss(outputs.flatten(0, 1), batch.actions.flatten(0, 1))
        return self.spec.target.choose(outputs), losses.view(batch.mask.shape)

    def losses(self, phase: str, model: nn.Module, batch: Batch, hint: Hint | None) -> Losses:
        return {"loss": self.predict(model, batch, hint)[1]}

    def held_out(self, model: nn.Module, batch: Batch, hint: Hint | None) -> tuple[Tensor, Tensor]:
        return self.predict(model, batch, hint)

    def check(self, model: nn.Module, batch: Batch) -> None:
        leaks.check_signature(model, self.spec.cnt)
        leaks.check_leaks(model, self.spec, batch)

    def actor(self, model: nn.Module, options: PlayOptions) -> Actor:
        return WindowActor(model, self.spec, options)
