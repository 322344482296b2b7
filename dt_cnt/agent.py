"""A trained agent: its network, and the model card that says how to rebuild and run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn

from dt_cnt.algos import registry
from dt_cnt.algos.base import Algorithm, Loss
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.data.column_use import ColumnUse
from dt_cnt.data.episode import MAX_EPISODE_STEPS
from dt_cnt.data.provenance import SourceName
from dt_cnt.data.spaces import Spaces
from dt_cnt.data.units import Moments, Range
from dt_cnt.engine import checkpoints, plugins
from dt_cnt.envs.spec import EnvSpec
from dt_cnt.errors import UserError
from dt_cnt.models.spec import Spec
from dt_cnt.runs import model_file
from dt_cnt.settings.common import Args, Compute, Section
from dt_cnt.settings.model import ModelSettings
from dt_cnt.settings.rl import EvalSettings

Factory = str | Callable[..., Any]  # `package.module:object`, or that object


class Card(Section):
    """The metadata in a model file. With the weights, it is all that a rollout needs."""

    task: Literal["atari", "gym"] = "atari"
    environment: EnvSpec
    update: int = 0
    custom_model: bool  # the model was passed as a Python object
    parts: dict[str, str] = {}  # the fingerprint of each plugin, by the setting that names it
    model: ModelSettings
    cnt: Recipe
    algorithm: Args = {}  # the algorithm's own settings
    eval: EvalSettings
    compute: Compute = Compute()
    # Facts about the training data.
    source: SourceName
    columns: ColumnUse | None = None
    max_timestep: int = Field(ge=0, le=MAX_EPISODE_STEPS)
    default_target: float | None  # None: the data had no rewards
    target_steps: int | None = None  # the episode length for that target, if length limits it
    # What the first observation adds to that target: a constant, then a weight for each value.
    start_shift: tuple[float, ...] = ()
    lowest_target: float = 0.0
    return_range: float = 1.0
    reward_range: tuple[float, float] = 0.0, 1.0
    action_range: Range = ((), ())

    @property
    def spaces(self) -> Spaces:
        return self.environment.spaces

    def make_algorithm(
        self,
        policy: Factory | None = None,
        encoder: Factory | None = None,
        moments: Mapping[str, Moments] | None = None,
        loss: Loss | None = None,
    ) -> Algorithm:
        """A plugin algorithm must be passed as `policy`, since a file never causes an import."""
        assert policy or ":" not in self.model.policy
        kind = registry.algorithm_class(policy or self.model.policy)
        args = self.model.encoder_args
        spec = Spec(
            self.spaces,
            self.model,
            self.cnt,
            registry.validated_settings(kind, self.model.policy, self.algorithm),
            self.compute.fast,
            self.max_timestep,
            self.return_range,
            self.reward_range,
            self.action_range,
            moments or {},
            partial(plugins.build, encoder, nn.Module, args=args) if encoder else None,
        )
        return kind(spec, loss)


def build_model(algorithm: Algorithm, factory: Factory | None) -> nn.Module:
    spec = algorithm.spec
    if factory is not None:
        return plugins.build_model(factory, spec, spec.model.args, spec.hint_size, spec.cnt)
    if ":" in spec.model.policy:
        return plugins.build(algorithm.build, nn.Module, args={}, name=spec.model.policy)
    return algorithm.build()


@dataclass
class Agent:
    card: Card
    algorithm: Algorithm
    model: nn.Module
    device: torch.device

    @property
    def built_in(self) -> bool:
        """Say whether none of the user's code runs in it."""
        own = self.card.parts.keys() & {"model.name", "model.encoder", "model.policy"}
        return not (self.card.custom_model or own)


def read_model(run: str | Path, update: int | None = None) -> tuple[dict[str, Tensor], Card]:
    path = model_file(run, update)
    weights, card = checkpoints.load_model(path)
    try:
        return weights, Card.model_validate(card)
    except ValidationError:
        raise UserError(f"{path} is damaged, or not an Atari model or a Gymnasium one.") from None


def load_agent(
    run: str | Path,
    device: torch.device,
    model: nn.Module | Factory | None = None,
    encoder: Factory | None = None,
    update: int | None = None,
    policy: Factory | None = None,
) -> Agent:
    weights, card = read_model(path := model_file(run, update))
    if card.custom_model and model is None:
        raise UserError(
            f"{run} was trained with a model of your own. Pass --model package.module:factory, or "
            "from Python, model=..."
        )
    restated = policy == card.model.policy and ":" not in card.model.policy
    given = {"model.policy": None if restated else policy}
    if not isinstance(model, nn.Module):
        given |= {"model.name": model, "model.encoder": encoder}
    names = {f"model.{key}": getattr(card.model, key) for key in ("policy", "name", "encoder")}
    plugins.check_given(run, given, names, card.parts, card.custom_model)
    algorithm = card.make_algorithm(policy, encoder)
    if isinstance(model, nn.Module):
        checkpoints.load_weights(model, weights, path)
    else:
        build = partial(build_model, algorithm, model)
        model = checkpoints.restore(build, weights, path, device, own=any(given.values()))
    return Agent(card, algorithm, model.to(device).eval(), device)
