"""The base class of every algorithm. To add one, subclass it and name the class with --policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dt_cnt.algos import contract
from dt_cnt.algos.actor import Actor, ActorOptions, MarkovActor
from dt_cnt.cnt.noise import Hint
from dt_cnt.config import Overlay
from dt_cnt.data.spaces import Nest
from dt_cnt.data.store import Store
from dt_cnt.data.transitions import Transitions
from dt_cnt.data.windows import Windows
from dt_cnt.engine.trainer import evaluating
from dt_cnt.models.spec import Spec
from dt_cnt.settings.common import Section

Loss = Callable[[Tensor, Tensor], Tensor]  # outputs (N, A) and targets (N, ...) to losses (N,)
Losses = dict[str, Tensor]  # each loss has a value for every step of the batch: (B, K)


class Algorithm(ABC):
    Settings: ClassVar[Any] = Section  # a dataclass or a pydantic model; `self.settings` is one
    actions: ClassVar[tuple[str, ...]] = "discrete", "continuous"
    needs_rewards: ClassVar[bool] = True
    takes_hints: ClassVar[bool] = False  # whether CNT applies
    takes_models: ClassVar[bool] = False  # whether a --model plugin can replace `build`
    takes_init_from: ClassVar[bool] = True
    has_default_target: ClassVar[bool] = True  # its scores are reported under a target return
    reports_action_error: ClassVar[bool] = True  # against the held-out episodes' actions
    update_range: ClassVar[tuple[int, int]] = 1, 10**12  # limits a length that is set in epochs
    # A plugin's own settings, for "all" runs, for a preset, for "atari" or "gym", or for a pair
    # such as "gym quick". Built-in algorithms have files in dt_cnt/presets instead.
    presets: ClassVar[dict[str, Overlay]] = {}

    def __init__(self, spec: Spec, loss: Loss | None = None) -> None:
        self.spec, self.settings, self.loss = spec, spec.settings, loss or spec.target.loss
        self.has_loss_plugin = loss is not None

    @classmethod
    def infer_from_data(
        cls, settings: Any, store: Store, steps: int | None, chunk: int
    ) -> dict[str, Any]:
        """Return values for settings that were left unset: its own, `eval`'s and the chunk."""
        return {}

    @abstractmethod
    def build(self) -> nn.Module:
        """Return one module that holds every network, including any target networks."""

    def optimisers(self, model: Any) -> Mapping[str, nn.Module | torch.optim.Optimizer]:
        """Map each optimiser's name to the module that it trains, or to a ready optimiser."""
        return {"model": model}

    def phases(self, update: int) -> Sequence[str] | None:
        """Return the names of the optimisers that step in this update, in order, or None for all.

        Each phase has its own call of `losses`. The phase "a+b" steps two on the same losses.
        """
        return None

    def rate(self, phase: str, progress: float) -> float:
        """Return a factor for the run's learning rate. `progress` goes from 0 to 1."""
        return 1.0

    @abstractmethod
    def losses(self, phase: str, model: Any, batch: Any, hint: Hint | None) -> Losses:
        """Return named losses. The phase minimises the sum of their means, and logs each."""

    def after_update(self, model: Any, update: int) -> None:  # noqa: B027
        """Make any change that is not a gradient step, such as updating target networks."""

    def act(self, model: Any, states: Nest) -> Tensor:
        """Return logits (..., A), or continuous actions (..., A) from -1 to 1."""
        return model(states)

    # The defaults below suit any algorithm that learns from transitions and has a Markov policy.

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> Windows:
        """Return the source of batches. Settings with the three names below shape them."""
        defaults = {"horizon": 1, "discount": 0.99, "clip_rewards": False}
        values: list[Any] = [getattr(self.settings, name, x) for name, x in defaults.items()]
        return Transitions(store, self.spec.model.context, episodes, *values, **options)

    def prepare(self, model: Any, training: Any, held_out: Any) -> None:  # noqa: B027
        """Do any set-up that needs both the new model and all the data. It runs on the CPU."""

    def fit(self, model: nn.Module, batches: Iterable[Any]) -> None:  # noqa: B027
        """Set a new model's statistics, such as input scales, from a sample of batches."""

    def check(self, model: nn.Module, batch: Any) -> None:
        """Before training, refuse a model with plugins whose outputs cannot be right."""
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

    def actor(self, model: nn.Module, options: ActorOptions) -> Actor:
        """Return the actor that runs the model in rollouts, `load_policy` and the export."""
        return MarkovActor(model, self.spec, options, self.act)
