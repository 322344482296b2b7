"""Reading the episodes of a Minari data set, in its HDF5, Arrow and Parquet forms.

Minari's own reader is not used: it cuts an Arrow episode after 32,768 rows, mistakes raw images for
JPEG if the metadata does not say, and allocates whatever size a file claims.
"""

import io
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dt_cnt.data.episode import check_length
from dt_cnt.data.spaces import Nest, Space, mapped
from dt_cnt.data.store import dataset, open_hdf5
from dt_cnt.errors import UserError
from dt_cnt.files import read_json
from dt_cnt.runtime import limits

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"


class MinariFiles:
    def __init__(self, folder: Path, metadata: dict[str, Any]) -> None:
        self.folder, self.form = folder, metadata.get("data_format", "hdf5")
        self.count = int(metadata["total_episodes"])
        self.has_jpeg = False  # whether any image that was read so far was a JPEG
        if self.form not in ("hdf5", "arrow", "parquet"):
            raise UserError(f"{folder} has the data format {self.form!r}, which is not known.")

    def lengths(self) -> list[int]:
        if self.form != "hdf5":
            files = (self.folder / str(index) / METADATA for index in range(self.count))
            return [int(read_json(file)["total_steps"]) for file in files]
        with open_hdf5(self.folder / MAIN_FILE) as file:
            return [len(dataset(file, f"episode_{i}/rewards", "biuf")) for i in range(self.count)]

    def _check_size(self, rows: int, space: Space) -> None:
        check_length(rows - 1, self.folder)
        if rows * math.prod(space.shape) > limits.memory() / 2:
            raise UserError(f"{self.folder} has an episode of {rows:,} x {space}: too large.")

    def _decoded(self, pictures: Any, space: Space) -> np.ndarray:
        self.has_jpeg, frames = True, np.empty((len(pictures), *space.shape), np.uint8)
        for step, picture in enumerate(pictures):
            with Image.open(io.BytesIO(bytes(picture)), formats=["JPEG"]) as image:
                if image.size != space.shape[1::-1]:
                    raise UserError(f"{self.folder} has a picture of {image.size}, not a {space}.")
                frames[step] = np.asarray(image).reshape(space.shape)
        return frames

    def _from_hdf5(self, file: Any, name: str, space: Space) -> np.ndarray:
        column = dataset(file, name, "biufO")
        self._check_size(len(column), space)
        if math.prod(column.shape[1:]) > max(math.prod(space.shape), 1 << 16):
            raise UserError(f"{self.folder} has {name} of shape {column.shape}, not {space}.")
        jpeg = space.kind == "image" and column.shape[1:] != space.shape
        return self._decoded(column[:], space) if jpeg else np.asarray(column[:])

    def _from_arrow(self, column: Any, space: Space) -> Nest:
        from pyarrow import types

        if space.kind == "dict":
            return {k: self._from_arrow(column.field(k), part) for k, part in space.parts.items()}
        self._check_size(len(column), space)
        if types.is_binary(column.type):
            return self._decoded(column.to_pylist(), space)
        values = column.flatten() if types.is_nested(column.type) else column
        return np.asarray(values).reshape(len(column), *space.shape)

    def read(self, index: int, wanted: dict[str, Space]) -> list[Nest]:
        """Return the `wanted` columns of an episode. The observations have one extra row."""
        if self.form == "hdf5":
            with open_hdf5(self.folder / MAIN_FILE) as file:
                read, group = partial(self._from_hdf5, file), f"episode_{index}"
                return [mapped(read, x.paths(f"{group}/{k}"), x.nest) for k, x in wanted.items()]
        from pyarrow import dataset as arrow

        skipped = ["_", ".", METADATA]
        files = arrow.dataset(self.folder / str(index), format=self.form, ignore_prefixes=skipped)
        check_length(files.count_rows() - 1, self.folder)
        table = files.to_table(list(wanted))
        # Arrow pads the other columns with one row, to the length of the observations.
        rows = {name: slice(None if name == "observations" else -1) for name in wanted}
        return [self._from_arrow(table[k].combine_chunks()[rows[k]], x) for k, x in wanted.items()]
