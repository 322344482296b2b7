"""Reading Fashion-MNIST's four IDX files, gzipped or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from dt_cnt.errors import UserError
from dt_cnt.vision.formats.search import locate
from dt_cnt.vision.splits import Dataset, Resident

CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# MNIST's files have the same names, so ./data as a whole is not searched.
LOCATIONS = ("data/fashion-mnist", "data/FashionMNIST", "/usr/share/datasets/fashion-mnist")
ADVICE = (
    "Install Debian's dataset-fashion-mnist, or put the four .gz files of "
    "https://github.com/zalandoresearch/fashion-mnist in data/fashion-mnist, or pass --data."
)
MAX_IMAGES = 1_000_000


def _idx_file(folder: Path, name: str) -> Path:
    # Some archivers and mirrors write "images.idx3" for "images-idx3".
    names = (f"{name}.gz", name, name.replace("-idx", ".idx"))
    return next(filter(Path.is_file, (folder / n for n in names)), folder / names[0])


def _read_idx(path: Path, row_shape: tuple[int, ...]) -> np.ndarray:
    if not path.exists():
        raise UserError(f"{path} is missing. {ADVICE}")
    axes = len(row_shape) + 1
    with path.open("rb") as raw:
        try:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{1 + axes}I", file.read(4 + 4 * axes))
            if magic != 0x800 + axes or tuple(shape[1:]) != row_shape:
                raise UserError(f"{path} is not one of Fashion-MNIST's IDX files.")
            if not 0 < shape[0] <= MAX_IMAGES:
                raise UserError(f"{path} claims {shape[0]:,} rows; the limit is {MAX_IMAGES:,}.")
            data = file.read(math.prod(shape) + 1)
        except (OSError, EOFError, zlib.error, struct.error):
            data, shape = b"", [1]  # reported as damaged below
    if len(data) != math.prod(shape):
        raise UserError(f"{path} is truncated or damaged. Copy it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _read_split(folder: Path, prefix: str) -> Resident:
    images = _read_idx(_idx_file(folder, f"{prefix}-images-idx3-ubyte"), (28, 28))
    path = _idx_file(folder, f"{prefix}-labels-idx1-ubyte")
    labels = _read_idx(path, ())
    if len(labels) != len(images) or labels.max() >= len(CLASSES):
        raise UserError(f"{path} should hold {len(images):,} labels from 0 to 9.")
    return Resident.of(images[:, None], labels)


def find(given: Path | None) -> Path:
    def holds(folder: Path) -> bool:
        return any(folder.glob("train-*idx?-ubyte*")) and "MNIST" not in folder.parts[-2:]

    return locate(given, list(map(Path, LOCATIONS)), holds, "Fashion-MNIST", ADVICE)


def read(given: Path | None) -> Dataset:
    folder = find(given)
    return Dataset(_read_split(folder, "train"), _read_split(folder, "t10k"), CLASSES)
