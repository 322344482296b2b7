"""Finding the data set at a path that the user gave, and choosing the reader for its format."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from dt_cnt.data.atari.games import canonical_game, game_in_path, recognise_game
from dt_cnt.data.formats import arrays, dopamine, listed, minari, replay_buffer, rlu, robomimic
from dt_cnt.data.formats.columns import open_arrays
from dt_cnt.data.formats.minari_files import MAIN_FILE, METADATA
from dt_cnt.data.formats.steps import Opener, source_of
from dt_cnt.data.formats.stores import read_store
from dt_cnt.data.source import DataLocation, ReadOptions, Source
from dt_cnt.data.store import Store, open_hdf5
from dt_cnt.errors import MissingDataError, UserError
from dt_cnt.files import read_json

MAX_DEPTH = 6
MAX_FOLDERS = 30_000  # all of d4rl-atari has about 15,000
SUFFIXES = (".h5", ".hdf5", ".hdf", ".npz")
FORMATS = (
    "Dopamine, d4rl-atari, RL Unplugged, TFDS, Minari, D4RL, d3rlpy, Diffusion Policy, LeRobot, "
    "robomimic, .npz or pickled data, a table, or a dt-cnt store"
)
ARCHIVES = ".zip", ".tar", ".tar.gz", ".tgz", ".csv.gz", ".tsv.gz", ".jsonl.gz"
TABLES = ".csv", ".tsv", ".parquet", ".jsonl", ".ndjson"
# How Spark, Dask, Arrow, Polars, DuckDB and Hugging Face name the parts of one table.
_TABLE_PART = re.compile(r"(part.*|.*-of-\d+.*|[0-9a-f]{8,}(-\d+)?|(data_)?\d+)\.parquet")
_PART = re.compile(r"-of-\d+|(observation|action|reward|terminal)_ckpt")
READERS = {
    "dopamine": dopamine.read,
    "d4rl-atari": dopamine.read,
    "rl-unplugged": rlu.read,
    "tfds": rlu.read,
    "minari": minari.read,
    "arrays": arrays.read,
    "store": read_store,
}
# These formats have named columns for --columns to pick. Only --env can give them an environment.
FORMATS_WITH_COLUMNS = "arrays", "episodes", "diffusion-policy", "lerobot", "robomimic", "table"


def opener(location: DataLocation, request: ReadOptions) -> Opener:
    """Return a function that opens the named columns of one of the formats in WITH_COLUMNS."""
    readers = {"arrays": arrays, "episodes": listed, "diffusion-policy": replay_buffer}
    if location.format in ("table", "lerobot"):
        from dt_cnt.data.formats import lerobot, tables  # imported late, since they load pyarrow

        readers = {"table": tables, "lerobot": lerobot}
    return partial(readers.get(location.format, robomimic).recording, location, request)


def _in_array_file(path: Path, named: bool = False) -> Iterator[DataLocation]:
    """Identify an HDF5 or .npz file. If the user `named` it, its reader will say what it lacks."""
    if path.suffix.lower() == ".npz":
        with open_arrays(path) as arrays:
            names, is_store, demos = {name.partition("/")[0] for name in arrays}, False, False
    else:
        with open_hdf5(path) as file:
            names, is_store = set(file), "format_version" in file.attrs
            demos = bool(robomimic.demonstrations(file))
    if is_store:
        yield DataLocation("store", path, Store(path).game or None)
    elif "obs" in names and names & {"episode_starts", "indices"}:
        yield DataLocation("episodes", path, None)
    elif replay_buffer.ENDS in names or demos:
        yield DataLocation("robomimic" if demos else "diffusion-policy", path, None)
    elif named or names & {"num_episodes", "observations"}:
        games = filter(None, map(recognise_game, [path.stem, *re.split(r"[-_. ]", path.stem)]))
        yield DataLocation("arrays", path, next(games, game_in_path(path.parent, 1)))


def _in_folder(folder: Path, names: list[str]) -> Iterator[DataLocation]:
    for reader in (dopamine, rlu, minari):
        yield from reader.find(folder, names)


def _self_contained(path: Path) -> list[DataLocation]:
    """Recognise a folder or archive that is one data set, so that it need not be searched."""
    if replay_buffer.is_zarr(path):
        return [DataLocation("diffusion-policy", path, None)]
    if not path.is_dir():
        return []
    if (info := path / "meta/info.json").is_file() and "codebase_version" in read_json(info):
        return [DataLocation("lerobot", path, None)]
    if files := sorted(path.glob("data-*-of-*.arrow")):  # as the `imitation` library saves them
        return [DataLocation("episodes", path, None, files=dict(enumerate(files)))]
    files = [*path.glob("[!._]*.parquet"), *path.glob("*=*/**/[!._]*.parquet")]
    if files and all(file.is_file() and _TABLE_PART.fullmatch(file.name) for file in files):
        return [DataLocation("table", path, None, files=dict(enumerate(files)))]
    return []


def _search_folder(top: Path, damaged: list[str]) -> Iterator[DataLocation]:
    seen, any_found = set(), False
    for folder, folders, names in os.walk(top, followlinks=True):
        here = Path(folder)
        visited = here.resolve() in seen
        seen.add(here.resolve())
        deep = len(here.relative_to(top).parts) >= MAX_DEPTH
        visible = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [] if visited or deep else visible
        if len(seen) > MAX_FOLDERS:
            raise UserError(f"{top} has over {MAX_FOLDERS:,} folders. Name the data's own folder.")
        names = [] if visited else sorted(name for name in names if not name.startswith("."))
        found = list(_in_folder(here, names))
        if any(data.format == "minari" for data in found):
            folders[:] = []  # its episodes' folders may hold Parquet files
        elif not visited and (whole := _self_contained(here)):
            folders[:], found = [], found + whole
        for name in names:
            found += _self_contained(here / name)
            if name.lower().endswith(SUFFIXES) and name != MAIN_FILE:
                try:
                    found += _in_array_file(here / name)
                except UserError as error:  # only a notice, unless no other data is found
                    damaged.append(str(error))
        any_found |= bool(found)
        yield from found
    if damaged and not any_found:
        raise UserError(damaged[0])


def _at_file(path: Path) -> list[DataLocation]:
    """Identify one file. It is a data set, one shard or checkpoint, or a data set's metadata."""
    siblings = sorted(os.listdir(path.parent))
    if path.name in ("dataset_info.json", dopamine.MANIFEST, METADATA, MAIN_FILE):
        return list(_in_folder(path.parent, siblings))
    if found := _self_contained(path) or list(_in_folder(path.parent, [path.name])):
        return found
    if checkpoint := re.search(r"_ckpt\.\d+\.gz$", path.name):
        return list(_in_folder(path.parent, [n for n in siblings if n.endswith(checkpoint[0])]))
    if (suffix := path.suffix.lower()) in (*TABLES, *listed.SUFFIXES):
        return [DataLocation("table" if suffix in TABLES else "episodes", path, None)]
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"\x89HDF" or path.suffix.lower() in SUFFIXES:
        return list(_in_array_file(path, named=True))
    if start.startswith(b"\x1f\x8b") and not path.name.endswith(ARCHIVES):  # a renamed shard
        return [DataLocation("rl-unplugged", path, game_in_path(path.parent, 2), None, {0: path})]
    return []


def _merged(found: list[DataLocation]) -> list[DataLocation]:
    """Merge the checkpoints of one run, which d4rl-atari keeps in separate folders."""
    sets: dict[tuple[str, Path, int | None], DataLocation] = {}
    for data in found:
        key = data.format, data.path, data.run
        if key in sets:
            twice = sets[key].files.keys() & data.files.keys()
            clash = f"two folders hold checkpoint {min(twice)}" if twice else sets[key].clash
            data = replace(data, files=sets[key].files | data.files, clash=clash)
        sets[key] = data
    return list(sets.values())


def _unread_files(location: DataLocation) -> tuple[str, ...]:
    """Return a notice of files that look like shards but are not read, such as renamed copies."""
    if location.format not in ("dopamine", "rl-unplugged", "tfds"):
        return ()
    entries = location.files.values()
    used = {path for x in entries for path in (x.values() if isinstance(x, dict) else [x])}
    rest = [
        path
        for path in sorted(location.path.iterdir())
        if _PART.search(path.name) and path not in used and not path.name.startswith(".")
        if not re.match(rf"run_(?!{location.run}-)\d+-", path.name)
    ]
    return (f"Files that are not read: {len(rest):,}, such as {rest[0]}.",) if rest else ()


def minari_home() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def locate(given: str | Path, request: ReadOptions) -> DataLocation:
    """Return the one data set at a path or a local Minari id that matches the request."""
    path = Path(given).expanduser()
    if not path.exists() and not (path := minari_home() / given).is_dir():
        raise MissingDataError(f"{given} does not exist, nor is it a Minari id in {minari_home()}.")
    damaged: list[str] = []
    if path.is_dir():
        candidates = _merged(list(_search_folder(path, damaged)))
    else:
        candidates = _merged(_at_file(path)) if path.is_file() else []
    if not candidates:
        archive = path.name.endswith(ARCHIVES)
        raise UserError(f"{path} holds no {FORMATS}.{' Unpack it first.' if archive else ''}")
    if request.task == "gym":
        candidates = [data for data in candidates if data.game is None] or candidates
    if request.game:
        game = canonical_game(request.game)
        named = [data for data in candidates if data.game == game]
        unnamed = [data for data in candidates if data.game is None]
        if not named and not unnamed:
            games = ", ".join(sorted({str(data.game) for data in candidates}))
            raise UserError(f"{path} holds {games} data, but --game is {game}.")
        candidates = named or unnamed
    runs = sorted({data.run for data in candidates if data.run is not None})
    if request.run is not None and runs and request.run not in runs:
        raise UserError(f"{path} has no run {request.run}; it has {', '.join(map(str, runs))}.")
    if request.run is not None and runs:
        candidates = [data for data in candidates if data.run == request.run]
    elif 1 in runs and len({data.game for data in candidates}) == 1:  # papers use run 1
        candidates = [data for data in candidates if data.run in (1, None)]
    if len(candidates) > 1:
        listed = "; ".join(
            f"{data.path} ({data.format}{'' if data.run is None else f', run {data.run}'})"
            for data in candidates[:4]
        )
        listed += "; ..." if candidates[4:] else ""
        advice = "Name one by its path, --game or --run."
        raise UserError(f"{path} holds {len(candidates)} data sets: {listed}. {advice}")
    [chosen] = candidates
    if chosen.clash:
        raise UserError(f"In {chosen.path}, {chosen.clash}. Move one away.")
    notices = _unread_files(chosen) if path.is_dir() else ()
    if request.run is None and chosen.run is not None and len(runs) > 1:
        notices += (f"{path} has {len(runs)} runs. Reading run {chosen.run}; --run picks another.",)
    return replace(chosen, notices=(*chosen.notices, *notices, *damaged))


def open_source(location: DataLocation, request: ReadOptions) -> Source:
    """Read a data set's metadata, and apply the options that override it."""
    if request.checkpoints and location.format in ("minari", *FORMATS_WITH_COLUMNS):
        raise UserError(f"{location.path} names no checkpoints, so --checkpoints cannot apply.")
    if request.columns and location.format not in FORMATS_WITH_COLUMNS:
        raise UserError(f"{location.path} is {location.format} data, so --columns cannot apply.")
    if location.format in READERS:
        source = READERS[location.format](location, request)
    elif request.is_atari(False):
        raise UserError(f"{location.path} holds no Atari data. train-gym takes it.")
    else:
        source = source_of(location.format, location.path, opener(location, request), request)
    if source.provenance.game and request.task == "gym":
        raise UserError(f"{location.path} holds {location.game} data. train-atari takes that.")
    if not source.provenance.game and (request.run or request.source or request.rewards):
        raise UserError("--run, --checkpoints, --source and --rewards are for Atari.")
    changes: dict[str, object] = {}
    if request.source:
        changes["source"] = request.source
    if request.rewards:
        changes["rewards_clipped"] = request.rewards == "clipped"
    provenance = source.provenance.model_copy(update=changes)
    return replace(source, provenance=provenance, notices=location.notices + source.notices)
