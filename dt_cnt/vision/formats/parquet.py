"""Reading images and labels from Hugging Face's parquet files."""

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.errors import UserError
from dt_cnt.progress import Progress
from dt_cnt.vision.images import open_image
from dt_cnt.vision.splits import Resident

MAX_BYTES = 2 << 30  # the largest decoded file; TinyImageNet's is 1.2 GB


def _open(path: Path, side: int) -> Any:
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
    except (ArrowException, OSError) as error:
        raise UserError(f"{path} is truncated, or not parquet: {error}") from None
    sizes = (file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
    if max(sum(sizes), file.metadata.num_rows * 3 * side**2) > MAX_BYTES:
        raise UserError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GB.")
    return file


def training_files(folder: Path, columns: Sequence[str], side: int) -> list[Path]:
    """Return the folder's training shards, or none if their columns show another data set."""
    files = sorted(folder.glob("train*.parquet"))
    return files if files and set(columns) <= set(_open(files[0], side).schema_arrow.names) else []


def read_split(
    files: Sequence[Path], columns: Sequence[str], side: int, classes: int
) -> tuple[Resident, list[str]]:
    """Return the examples of an image column and a label column, and the classes' names."""
    from pyarrow import ArrowException

    if (count := re.search(r"-of-(\d+)", files[0].name)) and int(count[1]) != len(files):
        raise UserError(f"{files[0]} is one of {int(count[1])} shards, but {len(files)} are here.")
    images, labels, names = [], [], []
    for path in files:
        try:
            table = _open(path, side).read(list(columns))
            with Progress("Loading", len(table), "images") as progress:
                for row, cell in enumerate(table[columns[0]].to_pylist()):
                    image = open_image(io.BytesIO(cell["bytes"]), 3, f"in row {row} of {path}")
                    if image.size != (side, side):
                        raise UserError(f"The image in row {row} of {path} is not {side}x{side}.")
                    images.append(np.asarray(image).transpose(2, 0, 1))
                    progress.advance()
            metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
            features = metadata.get("info", {}).get("features", {})
            names = features.get(columns[1], {}).get("names", [])
            shard_labels = table[columns[1]].to_pylist()
        except (ArrowException, OSError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise UserError(f"{path} is damaged, or of another data set: {error!r}.") from None
        if not shard_labels or not all(label in range(classes) for label in shard_labels):
            raise UserError(f"{path} should hold labels from 0 to {classes - 1}.")
        labels += shard_labels
    return Resident.of(np.stack(images), np.array(labels)), names
