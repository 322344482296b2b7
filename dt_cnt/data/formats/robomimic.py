"""robomimic's HDF5: a group of arrays for each demonstration."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from dt_cnt.data.formats.named import Get, Recording, source_of
from dt_cnt.data.source import Found, Request, Source
from dt_cnt.data.spaces import leaves
from dt_cnt.data.store import dataset, nested, open_hdf5


def _demos(file: h5py.File) -> list[str]:
    grouped = isinstance(file.get("data", getlink=True), h5py.HardLink)
    names = file["data"] if grouped and isinstance(file["data"], h5py.Group) else ()
    demos = [name for name in names if re.fullmatch(r"demo_\d+", name)]
    return [f"data/{name}" for name in sorted(demos, key=lambda name: int(name[5:]))]


def is_robomimic(path: Path) -> bool:
    with open_hdf5(path) as file:
        return bool(_demos(file))


def read(found: Found, request: Request) -> Source:
    path = found.path
    with open_hdf5(path) as file:
        demos = _demos(file)
        shapes = {name[1:]: array.shape[1:] for name, array in leaves(nested(file, demos[0]))}
        lengths = [len(dataset(file, f"{demo}/actions", "biuf")) for demo in demos]

    @contextmanager
    def opened() -> Iterator[Get]:
        with open_hdf5(path) as file:
            yield lambda index, name: np.asarray(dataset(file, f"{demos[index]}/{name}", "biuf"))

    seen = {name.removeprefix("obs/"): name for name in shapes if name.startswith("obs/")}
    recording = Recording(
        "robomimic",
        path,
        lengths,
        {name: shape for name, shape in shapes.items() if not name.startswith("next_obs/")},
        opened,
        seen,
        "actions",
        "rewards" if "rewards" in shapes else None,
        "dones" if "dones" in shapes else None,  # these may stay true, so only the last counts
        {name: f"next_{name}" for name in seen.values() if f"next_{name}" in shapes},
    )
    return source_of(recording, request)
