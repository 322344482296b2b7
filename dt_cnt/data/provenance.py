"""A store's metadata: which task its episodes are from, who played them, and how they were read.

Atari data and Gymnasium data store different fields, but both classes have the same interface.
An attribute that only one kind stores is a constant (a ClassVar) in the other.
"""

from typing import Any, ClassVar, Literal

from pydantic import field_validator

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
    """The provenance of any data that is not from Atari."""

    source: SourceName
    spaces: Spaces
    env: Environment | None = None
    references: tuple[float, float] | None = None  # the random and expert scores that came with it
    origin: dict[str, Any] = {}  # the format, file and options that made the store
    episode_origin: str = ""
    notes: tuple[str, ...] = ()
    has_rewards: bool = True
    shuffled: bool = False  # the rows were in no order, so each is an episode of its own
    columns: ColumnUse | None = None  # set if the data had named columns

    game: ClassVar[str] = ""
    rewards_clipped: ClassVar[bool] = False
    protocol: ClassVar[Emulation] = Emulation()
    unreplayable: ClassVar[str] = "it is not of Atari"

    @property
    def subject(self) -> str:
        return self.env.id if self.env else "logs"

    @property
    def title(self) -> str:
        data = "data" if self.source == "other" else f"{self.source} data"
        return f"{data} of {self.env.id}" if self.env else f"{data} that names no environment"

    def reading(self) -> list[str]:
        """Return the lines that tell the user how the data was read."""
        return [*(self.columns.lines() if self.columns else ()), *self.notes]

    def differences(self) -> list[str]:
        lines = [f"recorded through {w.name}" for w in (self.env.wrappers if self.env else ())]
        lines += ["its steps are in no order"] if self.shuffled else []
        lines += [] if self.has_rewards else ["it has no rewards"]
        return [*lines, *self.notes]


class AtariProvenance(Section):
    """The provenance of Atari data."""

    game: str
    source: SourceName
    rewards_clipped: bool
    protocol: Emulation = Emulation()
    origin: dict[str, Any] = {}  # the format, file and options that made the store
    episode_origin: str = ""  # what Episode.origin holds: "checkpoint", "epsilon" or nothing
    notes: tuple[str, ...] = ()  # differences from DQN replay that the other fields do not show
    unreplayable: str = ""  # why the emulator cannot reproduce the frames, if that is known

    env: ClassVar[None] = None
    references: ClassVar[None] = None
    has_rewards: ClassVar[bool] = True
    shuffled: ClassVar[bool] = False
    columns: ClassVar[None] = None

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

    def reading(self) -> list[str]:
        return []

    def differences(self) -> list[str]:
        """Return each way in which the data differs from DQN replay."""
        lines = [_PLAYERS[self.source]] if self.source in _PLAYERS else []
        lines += [] if self.rewards_clipped else ["rewards are raw, not clipped"]
        for name, value in self.protocol.model_dump(exclude_defaults=True).items():
            lines.append(f"{name} is {value}, not {Emulation.model_fields[name].default}")
        return [*lines, *self.notes]


Provenance = AtariProvenance | GymProvenance
