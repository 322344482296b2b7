"""Reading robomimic's HDF5, which Isaac Lab writes too: a group of arrays per demonstration."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import h5py
import numpy as np

from dt_cnt.data.formats.columns import Columns, Concatenated, Layout, Recording, datasets_in
from dt_cnt.data.source import DataLocation, ReadOptions
from dt_cnt.data.store import dataset, open_hdf5

DECLARED = {"observation": "obs/[^/]+", "action": "actions"}
# Isaac Lab's obs/datagen_info holds each step's own action, so observing it would leak the target.
LAYOUT = Layout(DECLARED, unknown="obs/(?!datagen_info/).*", prefix="obs/")


def demonstrations(file: h5py.File) -> list[str]:
    grouped = isinstance(file.get("data", getlink=True), h5py.HardLink)
    names = file["data"] if grouped and isinstance(file["data"], h5py.Group) else ()
    demos = [name for name in names if re.fullmatch(r"demo_\d+", name)]
    return [f"data/{name}" for name in sorted(demos, key=lambda name: int(name[5:]))]


@contextmanager
def recording(location: DataLocation, request: ReadOptions) -> Iterator[Recording]:
    path = location.path
    with open_hdf5(path) as file:
        demos, notices = demonstrations(file), []
        lengths = [len(dataset(file, f"{demo}/actions", "biuf")) for demo in demos]

        def column(name: str) -> Concatenated | np.ndarray:
            parts = [dataset(file, f"{demo}/{name}", "biuf") for demo in demos]
            if name.startswith("next_obs/"):  # some writers put the first observation before these
                parts = [x[-n:] if len(x) > n else x for x, n in zip(parts, lengths, strict=True)]
            combined = Concatenated(parts, f"In {path}, {name}", lengths)
            return combined[:] if len(combined.shape) <= 2 else combined  # images stay on disk

        if failed := sum(not file[demo].attrs.get("success", True) for demo in demos):
            notices.append(f"{failed:,} demonstrations are marked as failed, and are read too.")
        if isinstance(file.get("mask"), h5py.Group):
            keys = ", ".join(f"mask/{key}" for key in file["mask"])
            notices.append(f"Every demonstration is read. These filter keys are not used: {keys}.")
        rewards = ["rewards"] if any("rewards" in file[demo] for demo in demos) else []
        columns = Columns(datasets_in(file[demos[0]]) + rewards, column)
        yield Recording(path, columns, LAYOUT, lengths=lengths, notices=notices)
