"""A trained agent: its network, and the card that says how to play with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, ValidationError, field_validator, model_validator
from torch import Tensor, nn

from dt_cnt.algos.base import Algorithm, Loss
from dt_cnt.algos.cql import Cql
from dt_cnt.algos.imitation import Imitation
from dt_cnt.algos.settings import CqlSettings, ModelSettings
from dt_cnt.algos.spec import Spec
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.config import Section
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.data.episode import MAX_EPISODE_STEPS
from dt_cnt.data.provenance import Environment, SourceName
from dt_cnt.data.spaces import Spaces
from dt_cnt.engine import parts, saving
from dt_cnt.errors import UserError
from dt_cnt.nn.fast import accelerate
from dt_cnt.rl.settings import EvalSettings
from dt_cnt.runs import model_file

ALGORITHMS: dict[str, type[Algorithm]] = {"dt": Imitation, "bc": Imitation, "cql": Cql}
Factory = str | Callable[..., Any]  # `package.module:object`, or that object


class Card(Section):
    """All that playing needs beside the weights. It is saved in the model file."""

    task: Literal["atari", "gym"] = "atari"
    game: str = ""  # on Atari
    env: Environment | None = None  # elsewhere, with its spaces
    env_spaces: Spaces | None = None
    update: int = 0
    custom_model: bool  # it was given as an object
    parts: dict[str, str] = {}  # the fingerprint of each that a setting names
    model: ModelSettings
    cnt: Recipe
    cql: CqlSettings = CqlSettings()
    eval: EvalSettings
    # Facts about the training data.
    source: SourceName
    protocol: Emulation = Emulation()
    rewards_clipped: bool
    max_timestep: int = Field(ge=0, le=MAX_EPISODE_STEPS)
    default_target: float
    lowest_target: float = 0.0
    action_range: tuple[tuple[float, ...], tuple[float, ...]] = ((), ())
    references: tuple[float, float] | None = None  # its own random and expert scores

    @field_validator("game")
    @classmethod
    def _canonical(cls, game: str) -> str:
        return game and canonical_game(game)

    @model_validator(mode="after")
    def _playable(self) -> Self:
        if not (self.game or self.env_spaces):
            raise ValueError("it names no game, and no spaces")
        return self

    @property
    def spaces(self) -> Spaces:
        return self.env_spaces or Spaces.of_game(self.game)

    def algorithm(
        self,
        encoder: Factory | None = None,
        moments: Mapping[str, tuple[Tensor, Tensor]] | None = None,
        loss: Loss | None = None,
    ) -> Algorithm:
        own = (
            partial(parts.build, encoder, nn.Module, args=self.model.encoder_args)
            if encoder
            else None
        )
        facts = self.max_timestep, self.action_range, moments or {}
        spec = Spec(self.spaces, self.model, self.cnt, self.cql, *facts, own)
        return ALGORITHMS[self.model.policy](spec, loss)


def build_model(algorithm: Algorithm, factory: Factory | None) -> nn.Module:
    spec = algorithm.spec
    if factory is None:
        return algorithm.build()
    return parts.build_model(factory, spec, spec.model.args, spec.num_actions, spec.cnt)


@dataclass
class Agent:
    card: Card
    model: nn.Module
    device: torch.device

    @property
    def stock(self) -> bool:
        """Say whether none of the user's code runs in it."""
        own = self.card.parts.keys() & {"model.name", "model.encoder"}
        return not (self.card.custom_model or own)


def read_model(run: str | Path, update: int | None = None) -> tuple[dict[str, Tensor], Card]:
    path = model_file(run, update)
    weights, card = saving.load_model(path)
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
) -> Agent:
    (weights, card), path = read_model(run, update), model_file(run, update)
    if card.custom_model and model is None:
        raise UserError(
            f"{run} was trained with a model of your own. Pass --model package.module:factory, or "
            "from Python, model=..."
        )
    if isinstance(model, nn.Module):
        saving.load_weights(model, weights, path)
    else:
        given = {"model.name": model, "model.encoder": encoder}
        names = {"model.name": card.model.name, "model.encoder": card.model.encoder}
        parts.check_given(run, given, names, card.parts, card.custom_model)
        build = partial(build_model, card.algorithm(encoder), model)
        model = saving.restore(build, weights, path, device, own=bool(model or encoder))
    accelerate(model.to(device).eval())
    return Agent(card, model, device)
