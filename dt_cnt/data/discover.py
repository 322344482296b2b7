"""From the path that a user gave to the one data set that they meant."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from dt_cnt.data.atari.games import canonical_game, recognise_game
from dt_cnt.data.formats import (
    arrays,
    dopamine,
    listed,
    minari,
    replay_buffer,
    rlu,
    robomimic,
    stores,
)
from dt_cnt.data.formats.columns import opened
from dt_cnt.data.formats.minari_files import MAIN_FILE, METADATA
from dt_cnt.data.formats.steps import Opener, source_of
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.source import Found, Request, Source, game_in_path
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
    "store": stores.read,
}
# These have named columns for --columns to pick. They name no environment, so --env gives one.
WITH_COLUMNS = "arrays", "episodes", "diffusion-policy", "lerobot", "robomimic", "table"


def opener(found: Found, request: Request) -> Opener:
    if found.format in ("table", "lerobot"):
        from dt_cnt.data.formats import lerobot, tables

        return partial((tables if found.format == "table" else lerobot).recording, found, request)
    others = {"arrays": arrays, "episodes": listed, "diffusion-policy": replay_buffer}
    return partial(others.get(found.format, robomimic).recording, found, request)


def _in_arrays(path: Path, named: bool = False) -> Iterator[Found]:
    """A file that the user `named` goes to the reader in any case, which says what it lacks."""
    if path.suffix.lower() == ".npz":
        with opened(path) as arrays:
            names, ours, demos = {name.partition("/")[0] for name in arrays}, False, False
    else:
        with open_hdf5(path) as file:
            names, ours = set(file), "format_version" in file.attrs
            demos = bool(robomimic.demonstrations(file))
    if ours:
        yield Found("store", path, Store(path).game or None)
    elif "obs" in names and names & {"episode_starts", "indices"}:
        yield Found("episodes", path, None)
    elif replay_buffer.ENDS in names or demos:
        yield Found("robomimic" if demos else "diffusion-policy", path, None)
    elif named or names & {"num_episodes", "observations"}:
        games = filter(None, map(recognise_game, [path.stem, *re.split(r"[-_. ]", path.stem)]))
        yield Found("arrays", path, next(games, game_in_path(path.parent, 1)))


def _in_folder(folder: Path, names: list[str]) -> Iterator[Found]:
    for reader in (dopamine, rlu, minari):
        yield from reader.find(folder, names)


def _as_a_whole(path: Path) -> list[Found]:
    """Return the data set that a folder or an archive is, whose insides need no search."""
    if replay_buffer.is_zarr(path):
        return [Found("diffusion-policy", path, None)]
    if not path.is_dir():
        return []
    if (info := path / "meta/info.json").is_file() and "codebase_version" in read_json(info):
        return [Found("lerobot", path, None)]
    if files := sorted(path.glob("data-*-of-*.arrow")):  # as imitation saves, through `datasets`
        return [Found("episodes", path, None, files=dict(enumerate(files)))]
    files = [*path.glob("[!._]*.parquet"), *path.glob("*=*/**/[!._]*.parquet")]
    if files and all(file.is_file() and _TABLE_PART.fullmatch(file.name) for file in files):
        return [Found("table", path, None, files=dict(enumerate(files)))]
    return []


def _below(top: Path, damaged: list[str]) -> Iterator[Found]:
    seen, any_found = set(), False
    for folder, folders, names in os.walk(top, followlinks=True):
        here = Path(folder)
        again = here.resolve() in seen
        seen.add(here.resolve())
        deep = len(here.relative_to(top).parts) >= MAX_DEPTH
        hidden = (".", "__MACOSX")
        folders[:] = [] if again or deep else sorted(f for f in folders if not f.startswith(hidden))
        if len(seen) > MAX_FOLDERS:
            raise UserError(f"{top} has over {MAX_FOLDERS:,} folders. Name the data's own folder.")
        names = [] if again else sorted(name for name in names if not name.startswith("."))
        found = list(_in_folder(here, names))
        if any(one.format == "minari" for one in found):
            folders[:] = []  # its episodes' folders may hold Parquet files
        elif not again and (whole := _as_a_whole(here)):
            folders[:], found = [], found + whole
        for name in names:
            found += _as_a_whole(here / name)
            if name.lower().endswith(SUFFIXES) and name != MAIN_FILE:
                try:
                    found += _in_arrays(here / name)
                except UserError as error:  # a notice, unless nothing else is here
                    damaged.append(str(error))
        any_found |= bool(found)
        yield from found
    if damaged and not any_found:
        raise UserError(damaged[0])


def _at_file(path: Path) -> list[Found]:
    """Return the data of one file: that shard or checkpoint alone, or the set it describes."""
    siblings = sorted(os.listdir(path.parent))
    if path.name in ("dataset_info.json", dopamine.MANIFEST, METADATA, MAIN_FILE):
        return list(_in_folder(path.parent, siblings))
    if found := _as_a_whole(path) or list(_in_folder(path.parent, [path.name])):
        return found
    if checkpoint := re.search(r"_ckpt\.\d+\.gz$", path.name):
        return list(_in_folder(path.parent, [n for n in siblings if n.endswith(checkpoint[0])]))
    if (suffix := path.suffix.lower()) in (*TABLES, *listed.SUFFIXES):
        return [Found("table" if suffix in TABLES else "episodes", path, None)]
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"\x89HDF" or path.suffix.lower() in SUFFIXES:
        return list(_in_arrays(path, named=True))
    if start.startswith(b"\x1f\x8b") and not path.name.endswith(ARCHIVES):  # a renamed shard
        return [Found("rl-unplugged", path, game_in_path(path.parent, 2), None, {0: path})]
    return []


def _joined(found: list[Found]) -> list[Found]:
    sets: dict[tuple[str, Path, int | None], Found] = {}
    for one in found:
        key = one.format, one.path, one.run
        if key in sets:
            twice = sets[key].files.keys() & one.files.keys()
            clash = f"two folders hold checkpoint {min(twice)}" if twice else sets[key].clash
            one = replace(one, files=sets[key].files | one.files, clash=clash)
        sets[key] = one
    return list(sets.values())


def _passed_over(found: Found) -> tuple[str, ...]:
    """Name what looks like a part of the data set, and is not read: a copy, or a renamed file."""
    if found.format not in ("dopamine", "rl-unplugged", "tfds"):
        return ()
    entries = found.files.values()
    used = {path for one in entries for path in (one.values() if isinstance(one, dict) else [one])}
    rest = [
        path
        for path in sorted(found.path.iterdir())
        if _PART.search(path.name) and path not in used and not path.name.startswith(".")
        if not re.match(rf"run_(?!{found.run}-)\d+-", path.name)
    ]
    return (f"Files that are not read: {len(rest):,}, such as {rest[0]}.",) if rest else ()


def minari_home() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def existing(given: str | Path) -> Path:
    """Return the path that the user means. A local Minari id stands for its folder."""
    if (path := Path(given).expanduser()).exists():
        return path
    if (minari_home() / given).is_dir():
        return minari_home() / given
    raise MissingDataError(f"{given} does not exist, nor is it a Minari id in {minari_home()}.")


def locate(given: str | Path, request: Request) -> Found:
    path = existing(given)
    damaged: list[str] = []
    found = _joined(
        list(_below(path, damaged)) if path.is_dir() else _at_file(path) if path.is_file() else []
    )
    if not found:
        archive = path.name.endswith(ARCHIVES)
        raise UserError(f"{path} holds no {FORMATS}.{' Unpack it first.' if archive else ''}")
    if request.task == "gym":
        found = [one for one in found if one.game is None] or found
    if request.game:
        game = canonical_game(request.game)
        named = [one for one in found if one.game == game]
        unnamed = [one for one in found if one.game is None]
        if not named and not unnamed:
            games = ", ".join(sorted({str(one.game) for one in found}))
            raise UserError(f"{path} holds {games} data, but --game is {game}.")
        found = named or unnamed
    runs = sorted({one.run for one in found if one.run is not None})
    if request.run is not None and runs and request.run not in runs:
        raise UserError(f"{path} has no run {request.run}; it has {', '.join(map(str, runs))}.")
    if request.run is not None and runs:
        found = [one for one in found if one.run == request.run]
    elif 1 in runs and len({one.game for one in found}) == 1:  # "500k transitions" means run 1
        found = [one for one in found if one.run in (1, None)]
    if len(found) > 1:
        listed = "; ".join(
            f"{one.path} ({one.format}{'' if one.run is None else f', run {one.run}'})"
            for one in found[:4]
        )
        raise UserError(
            f"{path} holds {len(found)} data sets: {listed}{'; ...' if found[4:] else ''}. "
            "Name one by its path, --game or --run."
        )
    [chosen] = found
    if chosen.clash:
        raise UserError(f"In {chosen.path}, {chosen.clash}. Move one away.")
    notices = _passed_over(chosen) if path.is_dir() else ()
    if request.run is None and chosen.run is not None and len(runs) > 1:
        notices += (f"{path} has {len(runs)} runs. Reading run {chosen.run}; --run picks another.",)
    return replace(chosen, notices=(*chosen.notices, *notices, *damaged))


def open_source(found: Found, request: Request) -> Source:
    if request.checkpoints and found.format in ("minari", *WITH_COLUMNS):
        raise UserError(f"{found.path} names no checkpoints, so --checkpoints cannot apply.")
    if request.columns and found.format not in WITH_COLUMNS:
        raise UserError(f"{found.path} is {found.format} data, to which --columns does not apply.")
    if found.format in READERS:
        source = READERS[found.format](found, request)
    elif request.is_atari(False):
        raise UserError(f"{found.path} holds no Atari data. train-gym takes it.")
    else:
        source = source_of(found.format, found.path, opener(found, request), request)
    if isinstance(source.provenance, Provenance):
        if request.task == "gym":
            raise UserError(f"{found.path} holds {found.game} data. train-atari takes that.")
    elif request.run or request.source or request.rewards:
        raise UserError("--run, --checkpoints, --source and --rewards are for Atari.")
    changes: dict[str, object] = {}
    if request.source:
        changes["source"] = request.source
    if request.rewards:
        changes["rewards_clipped"] = request.rewards == "clipped"
    provenance = source.provenance.model_copy(update=changes)
    return replace(source, provenance=provenance, notices=found.notices + source.notices)
