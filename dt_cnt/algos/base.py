"""What an algorithm declares. Subclass this, and name the class with --policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dt_cnt.algos import contract
from dt_cnt.algos.actor import Actor, MarkovActor, PlayOptions
from dt_cnt.cnt.noise import Hint
from dt_cnt.config import Overlay
from dt_cnt.data.spaces import Nest
from dt_cnt.data.store import Store
from dt_cnt.data.transitions import Transitions
from dt_cnt.data.windows import Windows
from dt_cnt.engine.loop import evaluating
from dt_cnt.models.spec import Spec
from dt_cnt.settings.common import Section

Loss = Callable[[Tensor, Tensor], Tensor]  # outputs (N, A) and targets (N, ...) to losses (N,)
Losses = dict[str, Tensor]  # by name, each (B, K)
# Settings for "all" runs, a preset, "atari" or "gym", a pair such as "gym quick", or such a pair
# and the --model that is asked for.
Presets = dict[str, Overlay]


class Algorithm(ABC):
    Settings: ClassVar[Any] = Section  # a dataclass or a pydantic model; `self.settings` is one
    actions: ClassVar[tuple[str, ...]] = "discrete", "continuous"
    needs_rewards: ClassVar[bool] = True
    takes_hints: ClassVar[bool] = False  # whether CNT applies
    takes_models: ClassVar[bool] = False  # whether --model can stand in for `build`
    takes_init_from: ClassVar[bool] = True
    has_default_target: ClassVar[bool] = True  # its scores are reported under a target return
    reports_action_error: ClassVar[bool] = True  # against the held-out episodes' actions
    update_range: ClassVar[tuple[int, int]] = 1, 10**12  # of a run whose length is in epochs
    presets: ClassVar[Presets] = {}
    # What lies under `presets`: the sizes that are usual for an actor and a critic.
    usual: ClassVar[Presets] = {
        "all": {
            "model.context": 1,  # transitions in a row
            "model.layers": 2,
            "model.width": 256,
            "model.dropout": 0.0,
            "optim.lr": 3e-4,
            "optim.betas": (0.9, 0.999),
            "optim.weight_decay": 0.0,
            "optim.grad_clip": None,
            "optim.warmup_targets": 0,
            "optim.floor": 1.0,
            "train.batch_size": 256,
            "eval.protocol": "data",
            "eval.temperature": 0.0,
        },
        "paper": {"train.steps": 1_000_000, "data.holdout": 0.0},
        "quick": {
            "data.holdout": 0.05,
            "model.width": 128,
            "model.channels": (16, 32, 32),
            "optim.lr": 1e-3,
            "optim.decay_span": 1.0,
            "optim.floor": 0.02,
            "train.steps": 5000,
        },
        "atari": {"model.layers": 1, "eval.epsilon": 0.001},
        "atari quick": {
            "model.context": 8,
            "model.frames": "standardised",
            "train.batch_size": 12,  # so that an update costs about what the transformer's does
            "train.steps": 6000,
            "eval.epsilon": 0.01,  # with less, Breakout stalls for minutes before a serve
        },
    }

    def __init__(self, spec: Spec, loss: Loss | None = None) -> None:
        self.spec, self.settings, self.loss = spec, spec.settings, loss or spec.target.loss

    @classmethod
    def infer_from_data(
        cls, settings: Any, store: Store, steps: int | None, chunk: int
    ) -> dict[str, Any]:
        """Return values by the data: for unset own settings and those of play, a chunk of 0."""
        return {}

    @abstractmethod
    def build(self) -> nn.Module:
        """Return one module that holds every network, target networks too."""

    def optimisers(self, model: Any) -> Mapping[str, nn.Module | torch.optim.Optimizer]:
        """Name each phase. Give the module that the run's optimiser trains in it, or your own."""
        return {"model": model}

    def phases(self, update: int) -> Sequence[str] | None:
        """Return those of this update, in order. None stands for all, and "a+b" steps both."""
        return None

    def rate(self, phase: str, progress: float) -> float:
        """Return a factor for the run's learning rate. `progress` goes from 0 to 1."""
        return 1.0

    @abstractmethod
    def losses(self, phase: str, model: Any, batch: Any, hint: Hint | None) -> Losses:
        """The phase minimises the sum of their means, and each is logged."""

    def after_update(self, model: Any, update: int) -> None:  # noqa: B027
        """Change the model in any way but by its gradients, as by moving its targets."""

    def act(self, model: Any, states: Nest) -> Tensor:
        """Return logits (..., A), or continuous actions (..., A) from -1 to 1."""
        return model(states)

    # The rest suits any algorithm that learns from transitions, and acts on the newest state.

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> Windows:
        """The settings `discount`, `horizon` and `clip_rewards` apply, if there are such."""
        usual = {"horizon": 1, "discount": 0.99, "clip_rewards": False}
        looking: list[Any] = [getattr(self.settings, name, x) for name, x in usual.items()]
        return Transitions(store, self.spec.model.context, episodes, *looking, **options)

    def prepare(self, model: Any, training: Any, held_out: Any) -> None:  # noqa: B027
        """Let a new model and the two results of `batches` suit each other, on the CPU."""

    def fit(self, model: nn.Module, batches: Iterable[Any]) -> None:  # noqa: B027
        """Set what a new model takes from the data, given a sample of it."""

    def check(self, model: nn.Module, batch: Any) -> None:
        """Refuse a model that holds the user's own parts, if it cannot be right."""
        if type(self).actor is Algorithm.actor:
            with evaluating(model, batch.mask.device):
                outputs = self.act(model, batch.states)
            shape = (*batch.mask.shape, self.spec.num_actions)
            contract.check_outputs(outputs, shape, self.spec.continuous)

    def held_out(self, model: nn.Module, batch: Any, hint: Hint | None) -> tuple[Tensor, Tensor]:
        """Return the likeliest actions, and the sum (B, K) of all losses."""
        phases = (
            self.losses(phase, model, batch, hint)
            for phase in self.phases(0) or self.optimisers(model)
        )
        total = torch.stack([loss for losses in phases for loss in losses.values()]).sum(0)
        outputs = self.spec.masked(self.act(model, batch.states), batch.states)
        return outputs if self.spec.continuous else outputs.argmax(-1), total

    def actor(self, model: nn.Module, options: PlayOptions) -> Actor:
        """Return what plays with the model, in rollouts, `load_policy` and the export."""
        return MarkovActor(model, self.spec, options, self.act)
