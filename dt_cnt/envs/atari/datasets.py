"""Finding and opening the data that an Atari run trains on."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.atari.joining import joined
from dt_cnt.data.discover import locate, open_source
from dt_cnt.data.importer import DEFAULT_TRANSITIONS, Import
from dt_cnt.data.source import ReadOptions
from dt_cnt.data.store import Store, open_store
from dt_cnt.engine import identity
from dt_cnt.engine.experiment import Experiment
from dt_cnt.envs.atari.builtin import RECIPE, builtin_name, builtin_provenance, record_builtin
from dt_cnt.envs.atari.players import PLAYERS
from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.envs.family import BUILTIN, Family, FoundData, LoadedData
from dt_cnt.envs.spec import AtariEnvSpec
from dt_cnt.errors import MissingDataError, NoTaskError, UserError
from dt_cnt.files import DATA
from dt_cnt.progress import say
from dt_cnt.settings.rl import DataSettings, resolve_eval

BUILTIN_TRANSITIONS = {"quick": 100_000, "paper": 500_000}


class AtariFamily(Family[AtariSettings]):
    schema, continuous = AtariSettings, False

    def __init__(self, collect: Callable[[str], object]) -> None:
        """`collect` trains a DQN on a game, and writes a store to `collected_path(game)`."""
        self._collect = collect

    def find(self, user: Overlay) -> FoundData:
        keys = "game", "preset", "data.path", "data.more"
        named = config.build_some(AtariSettings, user, keys)
        plan = plan_data(named.game, named.data.path)
        preset = named.preset or ("paper" if plan.source == "dqn-replay" else "quick")
        location: Overlay = {"game": plan.game, "data.path": plan.path}
        if more := named.data.more:
            location["data.more"] = [plan_data(plan.game, one).path for one in more]
        defaults: Overlay = {"data.recording": RECIPE} if BUILTIN in (plan.path, *more) else {}
        if plan.path == BUILTIN and not more:  # beside other sources, this would cut them short too
            defaults["data.transitions"] = BUILTIN_TRANSITIONS[preset]
        return FoundData(location, plan.game, preset, defaults)

    def check(self, settings: AtariSettings) -> None:
        resolve_eval(settings.eval, settings.model, settings.cnt, continuous=False)

    def load(self, experiment: Experiment[AtariSettings]) -> LoadedData:
        game, data = str(experiment.settings.game), experiment.settings.data
        if _is_to_collect(game, data.path) and not experiment.saved:
            self._collect(game)
        store = _open_run_store(experiment)
        if store.game != game and not experiment.saved:
            raise UserError(f"{store.path} holds {store.game}, not {game}. Move it.")
        say(f"{store.path}: {store!r}")
        spec = AtariEnvSpec.of(store)
        return LoadedData(store, spec, {"recorded_as": spec.model_dump()}, {"game": store.game})

    def data_name(self, experiment: Experiment[AtariSettings]) -> str:
        game, path, saved = (
            experiment.settings.game,
            experiment.settings.data.path,
            experiment.saved,
        )
        if saved or _is_to_collect(str(game), path):
            source = saved["data"]["source"] if saved else "collected"
        else:
            source = plan_data(game, path).source
        return f"{source} {game} ({', '.join([str(path), *experiment.settings.data.more])})"

    def data_key(self, settings: AtariSettings) -> Hashable:
        data = settings.data
        size = data.transitions or settings.preset
        return settings.game, data.path, data.more, size, data.seed, data.recording


@dataclass(frozen=True)
class DataPlan:
    """Which data a run will train on, decided before any of it is recorded or imported."""

    game: str
    source: str
    path: str  # "builtin", or an absolute path
    prepare: Callable[[DataSettings], Store]


def plan_data(game: str | None, path: str | None) -> DataPlan:
    """Without a path, prefer DQN replay under ./data, then a collected store, then built-in data.

    For a game that has none of them, the plan names the store that is still to be collected.
    """
    if path is not None and path != BUILTIN:
        if not path.strip():
            raise UserError("--data is empty. Give a path, or `builtin`.")
        return _plan_from_disk(game, Path(path).expanduser())
    if game is None:
        raise NoTaskError("Name a game, as in --game Breakout.")
    if path is None:
        if store := _store_in_data(game, "dqn-replay") or _store_in_data(game, "collected"):
            return _plan_from_disk(game, store)
        if game not in PLAYERS:
            new = collected_path(game)
            return DataPlan(game, "collected", str(new.resolve()), lambda _: open_store(new))
    builtin_provenance(game, 1, 0)  # refuses a game that has no scripted policy
    return DataPlan(game, "scripted", BUILTIN, partial(_open_builtin, game))


def collected_path(game: str) -> Path:
    return DATA / f"{game}-collected.h5"


def _is_to_collect(game: str, path: str | None) -> bool:
    return path == str(collected_path(game).resolve()) and not collected_path(game).exists()


def _store_in_data(game: str, source: str) -> Path | None:
    expected = DATA / f"{game}-{source}.h5"
    if expected.exists() and open_store(expected).source == source:
        return expected
    matches = []
    for path in sorted([*DATA.glob("[!.]*.h5"), *DATA.glob("[!.]*.hdf5")]):
        with suppress(UserError):  # the folder may hold files that are not stores
            store = Store(path)
            if (store.game, store.source) == (game, source):
                matches.append(path)
    if len(matches) > 1:
        raise UserError(
            f"Several stores hold {source} data of {game}: {', '.join(map(str, matches))}. "
            "Choose one with --data."
        )
    return matches[0] if matches else None


def _how_to_make(path: Path, game: str | None) -> str:
    """Name the command that writes this store, if it has the name that one of them gives it."""
    commands = {"dqn-replay": "download", "collected": "collect --preset quick"}
    command = commands.get(path.stem.removeprefix(f"{game}-"))
    return f" `dt-cnt prepare-data {command} --game {game}` makes it." if command and game else ""


def _plan_from_disk(game: str | None, path: Path) -> DataPlan:
    request = ReadOptions(game, task="atari")
    try:
        found = locate(path, request)
    except MissingDataError as error:
        raise MissingDataError(f"{error}{_how_to_make(path, game)}") from None
    source = open_source(found, request)

    def prepare(settings: DataSettings) -> Store:
        if found.format == "store":
            store = open_store(found.path)
            if settings.transitions is None or settings.transitions >= len(store.actions):
                return store
        transitions = settings.transitions or DEFAULT_TRANSITIONS
        job = Import(source, request, str(found.path.resolve()), transitions, settings.seed)
        return job.cached()

    return DataPlan(source.provenance.game, source.provenance.source, str(path.resolve()), prepare)


def _builtin_path(game: str, settings: DataSettings) -> Path:
    transitions = settings.transitions or DEFAULT_TRANSITIONS
    return DATA / builtin_name(game, transitions, settings.seed, settings.recording)


def _open_builtin(game: str, settings: DataSettings) -> Store:
    if (path := _builtin_path(game, settings)).exists():
        return open_store(path)
    if settings.recording != RECIPE:
        raise UserError(
            f"Recording {settings.recording} is no longer made, and {path} is not here. Pass "
            "a copy of that store as --data."
        )
    transitions = settings.transitions or DEFAULT_TRANSITIONS
    say(f"Recording {transitions:,} steps of a scripted policy, once, to {path}.")
    return record_builtin(path, game, transitions, settings.seed)


def _open_run_store(experiment: Experiment[AtariSettings]) -> Store:
    settings, saved = experiment.settings, experiment.saved
    path = settings.data.path or BUILTIN
    if saved is None:
        return _with_more(plan_data(settings.game, path), settings)
    if path == BUILTIN or not Path(path).expanduser().exists():
        # A saved run keeps using the store that it recorded or imported, even without the source.
        unmoved = saved["settings"]["data"]["path"] in (path, str(Path(path).resolve()))
        unmoved &= tuple(saved["settings"]["data"].get("more", ())) == settings.data.more
        if unmoved and Path(saved["data"]["store"]).is_file():
            return open_store(saved["data"]["store"])
        if path != BUILTIN and not unmoved:
            raise UserError(f"{path} does not exist.")
        recorded = path == BUILTIN and _builtin_path(str(settings.game), settings.data).exists()
        if path != BUILTIN or (experiment.finished and unmoved and not recorded):
            raise MissingDataError(f"{path} does not exist.")
    try:
        plan = plan_data(settings.game, path)
    except UserError as error:
        raise identity.other_data(experiment.run.folder, error) from None
    return _with_more(plan, settings)


def _with_more(plan: DataPlan, settings: AtariSettings) -> Store:
    """Open the plan's store, and join it to those of `data.more`."""
    data = settings.data
    builtin_size = data.transitions or BUILTIN_TRANSITIONS[str(settings.preset)]
    for_builtin = data.model_copy(update={"transitions": builtin_size})
    plans = [plan, *(plan_data(plan.game, path) for path in data.more)]
    stores = [
        one.prepare(for_builtin if one.path == BUILTIN and data.more else data) for one in plans
    ]
    return joined(stores) if data.more else stores[0]
