"""Diffusion Policy's replay buffer: flat columns and `episode_ends`, in Zarr, HDF5 or .npz."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.formats import columns
from dt_cnt.data.formats.columns import Columns, Layout, Recording
from dt_cnt.data.source import DataLocation, ReadOptions
from dt_cnt.errors import UserError

ENDS = "episode_ends"
# The arrays that the tasks of Diffusion Policy and of its 3D version use as observations.
OBSERVED = (
    r"(obs|observation|state)s?([_/].+)?|keypoint|agent_pos|point_cloud|img|image|camera_\d+"
    r"|robot\d*_(eef_(pose?|quat|rot_axis_angle)|joint|gripper_(qpos|width))(_vel)?"
)
LAYOUT = Layout({"observation": OBSERVED}, unknown="(?!(timestamp|stage|n_contacts)$).*")


def _zipped_root(path: Path) -> str | None:
    """Return the folder inside a zip file that holds the Zarr store, or None if there is none."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    splits = (name.partition(f"meta/{ENDS}/") for name in names)
    return next((root.rstrip("/") for root, middle, _ in splits if middle), None)


def is_zarr(path: Path) -> bool:
    if path.is_dir():
        group = any((path / name).is_file() for name in (".zgroup", "zarr.json"))  # version 2 or 3
        return group and (path / "meta").is_dir()
    return path.suffix.lower() == ".zip" and _zipped_root(path) is not None


@contextmanager
def _zarr(path: Path) -> Iterator[Columns]:
    import zarr
    from zarr.storage import LocalStore, ZipStore

    top = "" if path.is_dir() else _zipped_root(path)
    with LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r") as store:

        def column(name: str) -> Any:
            group = "meta" if name == ENDS else "data"
            try:
                array = zarr.open_array(store, path=f"{top}/{group}/{name}", mode="r")
            except (ValueError, KeyError) as error:  # as for a codec that is not installed
                advice = "--columns ignore=NAME leaves it out"
                raise UserError(f"Cannot decode {name} of {path}: {error}. {advice}.") from None
            if "pickle" in repr(array.metadata).lower() or array.dtype.kind not in "biuf":
                raise UserError(f"In {path}, {name} is pickled or text, and is not loaded.")
            return array

        root = path if path.is_dir() else zipfile.Path(path, f"{top}/".lstrip("/"))
        yield Columns(sorted(one.name for one in (root / "data").iterdir() if one.is_dir()), column)


@contextmanager
def recording(location: DataLocation, request: ReadOptions) -> Iterator[Recording]:
    path = location.path
    with _zarr(path) if is_zarr(path) else columns.open_arrays(path) as arrays:
        try:
            ends = np.asarray(arrays[ENDS][:])
            if ends.ndim != 1 or ends.dtype.kind not in "iu":
                raise UserError(f"In {path}, {ENDS} should be a whole number for each episode.")
            steps = Columns((name for name in arrays if name != ENDS), arrays.read)
            yield Recording(path, steps, LAYOUT, lengths=np.diff(ends.astype(np.int64), prepend=0))
        except UserError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(f"{path} is damaged: {error}.") from None
