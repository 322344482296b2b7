"""Diffusion Policy's replay buffer: flat columns and `episode_ends`, in Zarr, HDF5 or .npz."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.formats import columns, roles
from dt_cnt.data.formats.named import Get, Recording, source_of
from dt_cnt.data.source import Found, Request, Source
from dt_cnt.data.spaces import leaves
from dt_cnt.errors import UserError

ENDS = "episode_ends"
GROUP_FILES = ".zgroup", "zarr.json"  # of Zarr's versions 2 and 3
Arrays = tuple[dict[str, Any], list[str]]  # and the names of those that cannot be decoded


def is_zarr(path: Path) -> bool:
    if path.is_dir():
        return any((path / name).is_file() for name in GROUP_FILES) and (path / "meta").is_dir()
    return path.suffix.lower() == ".zip" and _zipped_root(path) is not None


def _zipped_root(path: Path) -> str | None:
    """Zipping a store's folder puts that folder's name before every file."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    found = (name.partition(f"meta/{ENDS}/") for name in names)
    return next((root.rstrip("/") for root, middle, _ in found if middle), None)


@contextmanager
def _zarr(path: Path) -> Iterator[Arrays]:
    import zarr
    from zarr.storage import LocalStore, ZipStore

    zipped = not path.is_dir()
    with ZipStore(path, mode="r") if zipped else LocalStore(path, read_only=True) as store:
        root = zipfile.Path(path, f"{_zipped_root(path)}/".lstrip("/")) if zipped else path
        top, arrays, unread = (_zipped_root(path) or "") if zipped else "", {}, []
        names = sorted(one.name for one in (root / "data").iterdir() if one.is_dir())
        for name in (f"meta/{ENDS}", *(f"data/{name}" for name in names)):
            try:
                array = zarr.open_array(store, path=f"{top}/{name}", mode="r")
            except (ValueError, KeyError):  # as for a codec of pictures that is not installed
                unread.append(name.partition("/")[2])
                continue
            if "pickle" in repr(array.metadata).lower():
                raise UserError(f"In {path}, {name} is pickled, and is not loaded.")
            arrays[name.partition("/")[2]] = array
        yield arrays, unread


@contextmanager
def _arrays(path: Path) -> Iterator[Arrays]:
    if is_zarr(path):
        with _zarr(path) as found:
            yield found
    else:
        with columns.opened(path) as file:
            yield {name[1:]: array for name, array in leaves(file)}, []


def _gaps(arrays: Mapping[str, Any], path: Path) -> list[str]:
    """Zarr reads a chunk that is missing as zeros, and may also leave a chunk of zeros out."""
    chunked = {name: array for name, array in arrays.items() if hasattr(array, "nchunks")}
    partial = [name for name, array in chunked.items() if array.nchunks_initialized < array.nchunks]
    if "action" in partial:
        raise UserError(f"{path} lacks chunks of its actions. Is it a whole copy?")
    return [f"In {path}, {name!r} lacks chunks, which count as zeros." for name in partial]


def read(found: Found, request: Request) -> Source:
    path = found.path
    with _arrays(path) as (arrays, unread):
        ends = np.asarray(arrays.pop(ENDS)[:] if ENDS in arrays else ())
        if ends.ndim != 1 or ends.dtype.kind not in "iu" or not len(ends):
            raise UserError(f"In {path}, {ENDS} should be a whole number for each episode.")
        gaps = _gaps(arrays, path)
        shapes = {k: a.shape[1:] for k, a in arrays.items() if a.shape[:1] == (ends[-1],)}
        if short := sorted(set(arrays) - set(shapes)):
            raise UserError(f"In {path}, {short[0]!r} does not have {ends[-1]:,} steps.")
    edges = [0, *ends.tolist()]

    @contextmanager
    def opened() -> Iterator[Get]:
        with _arrays(path) as (arrays, _):

            def get(index: int, name: str) -> np.ndarray:
                try:
                    return np.asarray(arrays[name][edges[index] : edges[index + 1]])
                except (RuntimeError, ValueError) as error:
                    raise UserError(f"In {path}, {name!r} is damaged: {error}.") from None

            yield get

    reward = next((name for name in ("reward", "rewards") if name in shapes), None)
    action = "actions" if "actions" in shapes else "action"
    later, flags = roles.following(shapes), [name for name in shapes if roles.is_flag(name)]
    others = action, reward, *later.values(), *flags  # these would tell a policy the future
    seen = {name: name for name in shapes if name not in others}
    about = path, np.diff(edges).tolist(), shapes, opened, seen, action, reward
    recording = Recording("diffusion-policy", *about, following=later, unread=unread)
    return source_of(recording, request).noting(gaps)
