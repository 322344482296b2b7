"""The interface between the format readers and the sampler: a source, its shards and entries."""

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from dt_cnt.data.atari.games import canonical_game
from dt_cnt.data.environment import Environment
from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import SourceName
from dt_cnt.data.spaces import Spaces
from dt_cnt.errors import UserError
from dt_cnt.settings.common import CAMERA_SIZE

NamedColumns = Sequence[str] | Mapping[str, str | Sequence[str]]  # each text is ROLE=NAMES
ROLES = (
    *("episode", "time", "observation", "action", "reward"),
    *("terminated", "truncated", "done", "mask", "propensity", "choices", "ignore"),
)


class Entry(NamedTuple):
    """A span of a shard, usually one episode. Listing it is cheap, and `load` decodes its frames.

    `load` is valid only until the shard's next entry is requested.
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
    """A data set that a reader has opened. Its episodes are loaded only when they are sampled."""

    format: str
    provenance: Any  # a Provenance or a GymProvenance
    shards: list[Shard]
    notices: tuple[str, ...] = ()  # printed on import


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading the data. Where one is None, the files decide."""

    game: str | None = None
    run: int | None = None
    checkpoints: tuple[int, int] | None = None  # inclusive
    source: SourceName | None = None
    rewards: Literal["clipped", "raw"] | None = None
    reward_shift: int = 1  # RL Unplugged and TFDS store each reward this many steps early
    task: Literal["atari", "gym"] | None = None  # the kind of training that needs the data
    env: Environment | None = None  # from --env, for files that name no environment
    spaces: Spaces | None = None  # the spaces of `env`
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # name patterns, by role
    camera_size: int = CAMERA_SIZE  # the longer side that a camera's frames are shrunk to

    def is_atari(self, has_frames: bool) -> bool:
        """Return whether to read the data as Atari data, given whether it looks like frames."""
        return self.task == "atari" or bool(self.game) or (self.task is None and has_frames)

    def wants_checkpoint(self, number: int) -> bool:
        return self.checkpoints is None or self.checkpoints[0] <= number <= self.checkpoints[1]

    def resolve_game(self, named: str | None, where: Path) -> str:
        """Reconcile the game that the data names, if any, with --game."""
        asked = canonical_game(self.game) if self.game else None
        if named and asked and named != asked:
            raise UserError(f"{where} holds {named} data, but --game is {asked}.")
        game = named or asked
        if game is None:
            raise UserError(f"{where} does not say which game it holds. Pass --game.")
        return game


@dataclass(frozen=True)
class DataLocation:
    """The location and format of one data set on disk, before any of its episodes is read."""

    format: str
    path: Path
    game: str | None
    run: int | None = None
    files: dict[int, Any] = field(default_factory=dict)  # by checkpoint or shard number
    clash: str = ""  # if not empty, the reason why these files cannot be one data set
    notices: tuple[str, ...] = ()  # about files that are missing or not read

    def chosen_files(self, request: ReadOptions) -> list[tuple[int, Any]]:
        chosen = [item for item in sorted(self.files.items()) if request.wants_checkpoint(item[0])]
        if not chosen:
            raise UserError(
                f"{self.path} has checkpoints {min(self.files)}-{max(self.files)}, and none that "
                "--checkpoints names."
            )
        return chosen


def parse_columns(given: NamedColumns) -> dict[str, tuple[str, ...]]:
    """Parse --columns, or the equivalent Python mapping, into the name patterns of each role."""
    columns: dict[str, tuple[str, ...]] = {}
    texts = [given] if isinstance(given, str) else given
    pairs = given.items() if isinstance(given, Mapping) else (x.partition("=")[::2] for x in texts)
    for role, names in pairs:
        patterns = names.split(",") if isinstance(names, str) else names
        role, patterns = role.strip(), tuple(filter(None, map(str.strip, patterns)))
        if role not in ROLES or not patterns:
            raise UserError(f"--columns takes ROLE=NAMES, not {role!r}. Roles: {', '.join(ROLES)}.")
        columns[role] = columns.get(role, ()) + patterns
    return columns


def find_clash(claims: Iterable[tuple[Hashable, str]]) -> str:
    """Given (slot, file name) pairs, describe two files that claim one slot. X.gz counts as X."""
    first: dict[Hashable, str] = {}
    for slot, name in claims:
        if first.setdefault(slot, name).removesuffix(".gz") != name.removesuffix(".gz"):
            return f"{first[slot]} and {name} are not of one data set"
    return ""


def reward_notices(rewards: np.ndarray, where: object) -> tuple[str, ...]:
    if np.array_equal(rewards, np.round(rewards)):
        return ()
    return (
        f"{where} has rewards that are not whole numbers, so they were rescaled. A rollout "
        "subtracts the game's own rewards from the target return, so the two will not match.",
    )
