"""A trained agent: its network, and the card that says how to play with it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, ValidationError, field_validator
from torch import Tensor, nn

from dt_cnt.atari.model import DecisionTransformer
from dt_cnt.atari.settings import EvalSettings, ModelSettings
from dt_cnt.cnt.noise import Hint
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.config import Section
from dt_cnt.data.episode import MAX_EPISODE_STEPS
from dt_cnt.data.games import NUM_ACTIONS, canonical_game
from dt_cnt.data.protocol import Protocol
from dt_cnt.data.provenance import SourceName
from dt_cnt.engine import saving
from dt_cnt.errors import UserError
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
    protocol: Protocol
    rewards_clipped: bool
    max_timestep: int = Field(ge=0, le=MAX_EPISODE_STEPS)
    default_target: float
    lowest_target: float

    _canonical = field_validator("game")(canonical_game)

    @property
    def num_actions(self) -> int:
        return NUM_ACTIONS[self.game]

    def build_model(self) -> DecisionTransformer:
        return DecisionTransformer(self.model, self.cnt, self.num_actions, self.max_timestep)


@dataclass
class Agent:
    card: Card
    model: nn.Module
    device: torch.device

    def logits(
        self,
        returns_to_go: Tensor,
        states: Tensor,
        actions: Tensor,
        first_step: Tensor,
        hint: Hint | None,
        through: Callable[..., Any] | None = None,
    ) -> Tensor:
        """Call the model. A user's own need not take a hint unless the method gives one."""
        extra = {} if hint is None else {"hint": Hint(*(part.to(self.device) for part in hint))}
        logits = (through or self.model)(returns_to_go, states, actions, first_step, **extra)
        expected = (*actions.shape, self.card.num_actions)
        if not isinstance(logits, Tensor) or logits.shape != expected:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UserError(f"The model must return logits of shape {expected}, not {found}.")
        return logits.float()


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
        model = saving.restore(card.build_model, weights, model_file(run), device)
    else:
        saving.load_weights(model, weights, model_file(run))
    return Agent(card, model.to(device).eval(), device)
