"""A trained agent: its network, and the card that says how to play with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, ValidationError, field_validator
from torch import Tensor, nn

from dt_cnt.algos.base import Algorithm
from dt_cnt.algos.imitation import Imitation
from dt_cnt.algos.settings import ModelSettings
from dt_cnt.algos.spec import Spec
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.config import Section
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.atari.games import NUM_ACTIONS, canonical_game
from dt_cnt.data.episode import MAX_EPISODE_STEPS
from dt_cnt.data.provenance import SourceName
from dt_cnt.engine import saving
from dt_cnt.errors import UserError
from dt_cnt.nn.fast import accelerate
from dt_cnt.rl.settings import EvalSettings
from dt_cnt.runs import model_file


class Card(Section):
    """All that playing needs beside the weights. It is saved in the model file."""

    task: Literal["atari"] = "atari"
    game: str
    update: int = 0
    custom_model: bool
    model: ModelSettings
    cnt: Recipe
    eval: EvalSettings
    # Facts about the training data.
    source: SourceName
    protocol: Emulation
    rewards_clipped: bool
    max_timestep: int = Field(ge=0, le=MAX_EPISODE_STEPS)
    default_target: float
    lowest_target: float

    _canonical = field_validator("game")(canonical_game)

    @property
    def algorithm(self) -> Algorithm:
        return Imitation(Spec(NUM_ACTIONS[self.game], self.model, self.cnt, self.max_timestep))


@dataclass
class Agent:
    card: Card
    model: nn.Module
    device: torch.device


def read_model(run: str | Path) -> tuple[dict[str, Tensor], Card]:
    path = model_file(run)
    weights, card = saving.load_model(path)
    try:
        return weights, Card.model_validate(card)
    except ValidationError:
        raise UserError(f"{path} is damaged, or not an Atari model.") from None


def load_agent(run: str | Path, device: torch.device, model: nn.Module | None = None) -> Agent:
    weights, card = read_model(run)
    if model is None:
        if card.custom_model:
            raise UserError(
                f"{run} was trained with a model of your own. Play it from Python, with "
                "dt_cnt.load_policy(run, model=...)."
            )
        model = saving.restore(card.algorithm.build, weights, model_file(run), device)
    else:
        saving.load_weights(model, weights, model_file(run))
    accelerate(model.to(device).eval())
    return Agent(card, model, device)
