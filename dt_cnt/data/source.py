"""What a reader hands to the sampler: shards that list whole episodes lazily, in file order."""

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from dt_cnt.data.atari.games import canonical_game, recognise_game
from dt_cnt.data.environment import Environment
from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import SourceName
from dt_cnt.data.spaces import Spaces
from dt_cnt.errors import UserError

NamedColumns = Sequence[str] | Mapping[str, str | Sequence[str]]  # each text is ROLE=NAMES
ROLES = (
    *("episode", "time", "observation", "action", "reward"),
    *("terminated", "truncated", "done", "mask", "propensity", "choices", "ignore"),
)


class Entry(NamedTuple):
    """A stretch of a shard, usually one episode. Listing it is cheap; `load` decodes its frames.

    `load` works only until the shard's next entry is asked for.
    """

    steps: int
    load: Callable[[], list[Episode]]


Entries = Generator[Entry, None, None]


@dataclass(frozen=True)
class Shard:
    """One of a data set's checkpoints or files."""

    path: Path
    entries: Callable[[], Entries]
    random_access: bool = False  # whether skipping an entry is free


@dataclass(frozen=True)
class Source:
    format: str
    provenance: Any  # a Provenance or a GymProvenance
    shards: list[Shard]
    notices: tuple[str, ...] = ()  # for whoever imports it


@dataclass(frozen=True)
class Request:
    """What the user said about the data. None leaves it to the files."""

    game: str | None = None
    run: int | None = None
    checkpoints: tuple[int, int] | None = None  # inclusive
    source: SourceName | None = None
    rewards: Literal["clipped", "raw"] | None = None
    reward_shift: int = 1  # RL Unplugged and TFDS store each reward this many steps early
    task: Literal["atari", "gym"] | None = None  # that it is wanted for
    env: Environment | None = None  # that of --env, and its spaces, for files that name none
    spaces: Spaces | None = None
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # patterns, by role

    def is_atari(self, has_frames: bool) -> bool:
        """Say whether to read the data as a game's, given whether it looks like that."""
        return self.task == "atari" or bool(self.game) or (self.task is None and has_frames)

    def wants_checkpoint(self, number: int) -> bool:
        return self.checkpoints is None or self.checkpoints[0] <= number <= self.checkpoints[1]

    def settle_game(self, named: str | None, where: Path) -> str:
        """Reconcile the game that the data names, if any, with --game."""
        asked = canonical_game(self.game) if self.game else None
        if named and asked and named != asked:
            raise UserError(f"{where} holds {named} data, but --game is {asked}.")
        game = named or asked
        if game is None:
            raise UserError(f"{where} does not say which game it holds. Pass --game.")
        return game


@dataclass(frozen=True)
class Found:
    """One data set on disk: a game's run in one format, before any of it is read."""

    format: str
    path: Path
    game: str | None
    run: int | None = None
    files: dict[int, Any] = field(default_factory=dict)  # by checkpoint or shard number
    clash: str = ""  # why its files cannot all be one data set
    notices: tuple[str, ...] = ()  # of files that are passed over, or missing

    def chosen_files(self, request: Request) -> list[tuple[int, Any]]:
        chosen = [item for item in sorted(self.files.items()) if request.wants_checkpoint(item[0])]
        if not chosen:
            raise UserError(
                f"{self.path} has checkpoints {min(self.files)}-{max(self.files)}, and none that "
                "--checkpoints names."
            )
        return chosen


def parse_columns(given: NamedColumns) -> dict[str, tuple[str, ...]]:
    """Read --columns, or from Python a mapping from roles."""
    found: dict[str, tuple[str, ...]] = {}
    texts = [given] if isinstance(given, str) else given
    pairs = given.items() if isinstance(given, Mapping) else (x.partition("=")[::2] for x in texts)
    for role, names in pairs:
        patterns = names.split(",") if isinstance(names, str) else names
        role, patterns = role.strip(), tuple(filter(None, map(str.strip, patterns)))
        if role not in ROLES or not patterns:
            raise UserError(f"--columns takes ROLE=NAMES, not {role!r}. Roles: {', '.join(ROLES)}.")
        found[role] = found.get(role, ()) + patterns
    return found


def clash(claims: Iterable[tuple[Hashable, str]]) -> str:
    """Name two files that claim one place, unless one is merely the other's gzip."""
    first: dict[Hashable, str] = {}
    for place, name in claims:
        if first.setdefault(place, name).removesuffix(".gz") != name.removesuffix(".gz"):
            return f"{first[place]} and {name} are not of one data set"
    return ""


def reward_notices(rewards: np.ndarray, where: object) -> tuple[str, ...]:
    if np.array_equal(rewards, np.round(rewards)):
        return ()
    return (
        f"{where} has rewards that are not whole numbers, so they were rescaled. In play the "
        "target falls by the game's own rewards, so a Decision Transformer will misjudge it.",
    )


def game_in_path(folder: Path, levels: int = 3) -> str | None:
    """Return the game that the folder, or one of those just above it, is named after."""
    names = folder.absolute().parts[: -levels - 1 : -1]
    return next(filter(None, map(recognise_game, names)), None)
