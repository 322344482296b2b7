"""Which data a run trains on, decided before any of it is recorded or imported."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dt_cnt.data.discover import locate, open_source
from dt_cnt.data.importer import DEFAULT_TRANSITIONS, Import
from dt_cnt.data.source import Request
from dt_cnt.data.store import Store, open_store
from dt_cnt.envs.atari.builtin import RECIPE, builtin_name, builtin_provenance, record_builtin
from dt_cnt.errors import NoTaskError, UserError
from dt_cnt.files import DATA
from dt_cnt.progress import say
from dt_cnt.settings.rl import DataSettings

BUILTIN = "builtin"


@dataclass(frozen=True)
class DataPlan:
    game: str
    source: str
    path: str  # "builtin", or absolute
    prepare: Callable[[DataSettings], Store]


def default_store(game: str) -> Path | None:
    """Return the game's DQN-replay store under ./data, if there is one."""
    usual = DATA / f"{game}-dqn-replay.h5"
    if usual.exists() and open_store(usual).source == "dqn-replay":
        return usual
    found = []
    for path in sorted([*DATA.glob("[!.]*.h5"), *DATA.glob("[!.]*.hdf5")]):
        with suppress(UserError):  # the folder may hold other files
            store = Store(path)
            if (store.game, store.source) == (game, "dqn-replay"):
                found.append(path)
    if len(found) > 1:
        raise UserError(
            f"Several stores hold DQN replay of {game}: {', '.join(map(str, found))}. "
            "Choose one with --data."
        )
    return found[0] if found else None


def builtin_path(game: str, settings: DataSettings) -> Path:
    transitions = settings.transitions or DEFAULT_TRANSITIONS
    return DATA / builtin_name(game, transitions, settings.seed, settings.recording)


def _builtin(game: str) -> DataPlan:
    builtin_provenance(game, 1, 0)  # refuses a game without a player

    def prepare(settings: DataSettings) -> Store:
        transitions = settings.transitions or DEFAULT_TRANSITIONS
        path = builtin_path(game, settings)
        if path.exists():
            return open_store(path)
        if settings.recording != RECIPE:
            raise UserError(
                f"Recording {settings.recording} is no longer made, and {path} is not here. Pass "
                "a copy of that store as --data."
            )
        say(f"Recording {transitions:,} steps of scripted play, once, to {path}.")
        return record_builtin(path, game, transitions, settings.seed)

    return DataPlan(game, "scripted", BUILTIN, prepare)


def _on_disk(game: str | None, path: Path) -> DataPlan:
    request = Request(game, task="atari")
    found = locate(path, request)
    source = open_source(found, request)

    def prepare(settings: DataSettings) -> Store:
        if found.format == "store":
            store = open_store(found.path)
            if settings.transitions is None or settings.transitions >= len(store.actions):
                return store
        transitions = settings.transitions or DEFAULT_TRANSITIONS
        return Import(
            source, request, str(found.path.resolve()), transitions, settings.seed
        ).cached()

    return DataPlan(source.provenance.game, source.provenance.source, str(path.resolve()), prepare)


def plan_data(game: str | None, given: str | None) -> DataPlan:
    if given is not None and given != BUILTIN:
        if not given.strip():
            raise UserError("--data is empty. Give a path, or `builtin`.")
        return _on_disk(game, Path(given).expanduser())
    if game is None:
        raise NoTaskError("Name a game, as in --game Breakout.")
    store = default_store(game) if given is None else None
    return _on_disk(game, store) if store else _builtin(game)
