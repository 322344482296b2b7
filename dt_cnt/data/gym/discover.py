"""From what a user gave as --data to the one data set that they meant."""

import os
from pathlib import Path

from dt_cnt.data.discover import HDF5_SUFFIXES
from dt_cnt.data.formats import stores
from dt_cnt.data.formats.minari import MAIN_FILE, METADATA
from dt_cnt.data.gym import arrays, minari
from dt_cnt.data.provenance import Environment
from dt_cnt.data.source import Source
from dt_cnt.data.spaces import Spaces
from dt_cnt.data.store import open_hdf5, open_store
from dt_cnt.errors import MissingDataError, UserError

FORMATS = "Minari, D4RL, d3rlpy or .npz data, or a dt-cnt store"
MAX_DEPTH = 4  # from Minari's own folder down to a data set's


def _under(folder: Path, depth: int = 0) -> list[Path]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith((".", "__MACOSX")))
    if METADATA in names and (MAIN_FILE in names or folder.absolute().name == "data"):
        return [folder]
    found = [folder / name for name in names if name.lower().endswith((*HDF5_SUFFIXES, ".npz"))]
    for inner in (folder / name for name in names if depth < MAX_DEPTH):
        found += _under(inner, depth + 1) if inner.is_dir() and len(found) < 2 else []
    return found


def locate(given: str) -> Path:
    """Return a file, or a Minari data set's `data` folder. A local Minari id stands for a path."""
    path = Path(given).expanduser()
    if not path.exists():
        home = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
        if not (path := home / given).is_dir():
            raise MissingDataError(f"{given} does not exist, nor is it a Minari id in {home}.")
    if path.name in (METADATA, MAIN_FILE):
        path = path.parent
    found = _under(path) if path.is_dir() else [path]
    if not found:
        raise UserError(f"{path} holds no {FORMATS}.")
    if found[1:]:
        raise UserError(f"{path} holds {found[0]} and {found[1]}. Name one data set.")
    return found[0].resolve()


def is_store(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() == ".npz":
        return False
    with open_hdf5(path) as file:
        return "format_version" in file.attrs


def open_source(path: Path, spaces: Spaces | None = None, env: Environment | None = None) -> Source:
    """`spaces` and `env` are those of --env, for files that do not say them."""
    if path.is_dir():
        return minari.read(path)
    if not is_store(path):
        return arrays.read(path, spaces, env)
    if (store := open_store(path)).game:
        raise UserError(f"{path} holds {store.game} data. train-atari takes that.")
    return stores.source(store)
