"""What a store says about itself."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.data.column_use import ColumnUse
from dt_cnt.data.environment import Environment
from dt_cnt.data.spaces import Spaces
from dt_cnt.settings.common import Section

SourceName = Literal["dqn-replay", "collected", "scripted", "other"]

_PLAYERS = {
    "collected": "a DQN trained by dt-cnt played it, not the published agents",
    "scripted": "a scripted player that reads the console's RAM played it",
    "other": "it is not known to come from the published DQN agents",
}


class GymProvenance(Section):
    source: SourceName
    spaces: Spaces
    env: Environment | None = None
    references: tuple[float, float] | None = None  # this data's own random and expert scores
    origin: dict[str, Any] = {}  # the format, file and options that made the store
    episode_origin: str = ""
    notes: tuple[str, ...] = ()
    has_rewards: bool = True
    shuffled: bool = False  # its rows were in no order, so each is an episode of its own
    columns: ColumnUse | None = None  # of data that has columns with names

    @property
    def subject(self) -> str:
        return self.env.id if self.env else "logs"

    @property
    def title(self) -> str:
        data = "data" if self.source == "other" else f"{self.source} data"
        return f"{data} of {self.env.id}" if self.env else f"{data} that names no environment"

    def reading(self) -> list[str]:
        """Return what whoever trains on it should know of how it was read."""
        return [*(self.columns.lines() if self.columns else ()), *self.notes]

    def differences(self) -> list[str]:
        wrappers = [f"recorded through {w.name}" for w in (self.env.wrappers if self.env else ())]
        order = ["its steps are in no order"] if self.shuffled else []
        return [
            *wrappers,
            *order,
            *([] if self.has_rewards else ["it has no rewards"]),
            *self.notes,
        ]


class Provenance(BaseModel):
    """Of Atari data."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    game: str
    source: SourceName
    rewards_clipped: bool
    protocol: Emulation = Emulation()
    origin: dict[str, Any] = {}  # the format, file and options that made the store
    episode_origin: str = ""  # what each episode's origin is: "checkpoint", "epsilon" or nothing
    notes: tuple[str, ...] = ()  # differences from DQN replay that the other fields do not show
    unreplayable: str = ""  # why the emulator cannot reproduce the frames, if that is known

    _canonical = field_validator("game")(canonical_game)

    @property
    def spaces(self) -> Spaces:
        return Spaces.of_game(self.game)

    @property
    def subject(self) -> str:
        return self.game

    @property
    def title(self) -> str:
        return f"{self.source} {self.game}"

    def differences(self) -> list[str]:
        """Return each way in which the data differs from DQN replay."""
        found = [_PLAYERS[self.source]] if self.source in _PLAYERS else []
        if not self.rewards_clipped:
            found.append("rewards are raw, not clipped")
        found += [
            f"{name} is {value}, not {getattr(Emulation(), name)}"
            for name, value in self.protocol.model_dump(exclude_defaults=True).items()
        ]
        return found + list(self.notes)


AnyProvenance = Provenance | GymProvenance
