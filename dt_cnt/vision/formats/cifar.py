"""CIFAR-10 and CIFAR-100: pickles or binary records, unpacked or archived; parquet; images."""

import gzip
import tarfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from dt_cnt.data.formats import pickles
from dt_cnt.errors import MissingDataError, UserError
from dt_cnt.vision.formats import folders, parquet
from dt_cnt.vision.formats.search import locate
from dt_cnt.vision.splits import Dataset, Resident, class_names

SHAPE, PIXELS = (3, 32, 32), 3072
MAX_BYTES = 1 << 30  # of a file, or of all that an archive holds; the real ones have under 0.2 GB


class Variant(NamedTuple):
    name: str
    classes: int
    train: tuple[str, ...]  # the pickles' names; the binary files add .bin
    test: str
    meta: str
    names_file: str  # beside the binary files
    prefix: str  # of the keys `labels` and `label_names`, and of parquet's `label`
    md5: str  # of the Python archive


VARIANTS = {
    "cifar10": Variant(
        *("CIFAR-10", 10, tuple(f"data_batch_{i}" for i in range(1, 6)), "test_batch"),
        *("batches.meta", "batches.meta.txt", "", "c58f30108f718f92721af3b95e74349a"),
    ),
    "cifar100": Variant(
        *("CIFAR-100", 100, ("train",), "test"),
        *("meta", "fine_label_names.txt", "fine_", "eb9058c3a382ffc7106e4002c42a8d85"),
    ),
}
Shard = tuple[np.ndarray, np.ndarray]


def _checked(images: Any, labels: Any, v: Variant, name: object) -> Shard:
    rows = isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.ndim == 2
    if not rows or images.shape[1] != PIXELS or not len(images):
        raise UserError(f"{name} does not hold {v.name}'s images, of {PIXELS:,} bytes each.")
    listed = labels.tolist() if isinstance(labels, np.ndarray) else labels
    counted = isinstance(listed, list) and len(listed) == len(images)
    if not counted or not all(label in range(v.classes) for label in listed):
        raise UserError(f"{name} should hold {len(images):,} labels from 0 to {v.classes - 1}.")
    return images.reshape(-1, *SHAPE), np.array(listed)


def _dataset(train: list[Shard], test: list[Shard], names: Any, v: Variant) -> Dataset:
    splits = [
        Resident.of(*map(np.concatenate, zip(*parts, strict=True))) for parts in (train, test)
    ]
    return Dataset(splits[0], splits[1], class_names(names, v.classes))


def _from_files(get: Callable[[str], bytes | None], where: Path, v: Variant) -> Dataset:
    binary = any(get(f"{name}.bin") is not None for name in (v.test, v.train[0]))

    def part(name: str) -> Shard:
        name += ".bin" if binary else ""
        data, path, label_bytes = get(name), where / name, 1 + bool(v.prefix)
        if data is None:
            raise UserError(f"{path} is missing, so this is not a whole copy of {v.name}.")
        if not binary:
            content = pickles.load(data, path, dict)
            return _checked(content.get("data"), content.get(f"{v.prefix}labels"), v, path)
        if len(data) % (label_bytes + PIXELS):
            raise UserError(f"{path} is truncated, or not a file of {v.name}'s records.")
        records = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + PIXELS)
        return _checked(records[:, label_bytes:], records[:, label_bytes - 1], v, path)

    names: Any = None
    if listed := get(v.names_file if binary else v.meta):
        if binary:
            names = listed.decode("utf-8-sig", "replace").split()
        else:
            names = pickles.load(listed, where / v.meta, dict).get(f"{v.prefix}label_names")
    return _dataset(list(map(part, v.train)), [part(v.test)], names, v)


def _read_file(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB.")
    return path.read_bytes()


def _from_archive(path: Path, v: Variant) -> Dataset:
    """Read the members into memory. Nothing is unpacked to disk."""
    members, total = {}, 0
    try:
        with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if (total := total + member.size + tarfile.BLOCKSIZE) > MAX_BYTES:
                    raise UserError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GB.")
                if member.isfile() and (file := archive.extractfile(member)):
                    members[PurePosixPath(member.name).name] = file.read()
            stream.read(1 << 20)  # gzip's checksum follows tar's padding
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    return _from_files(members.get, path, v)


def _parquet_files(folder: Path, v: Variant) -> list[Path]:
    return parquet.training_files(folder, ("img", f"{v.prefix}label"), SHAPE[1])


def _from_parquet(folder: Path, v: Variant) -> Dataset:
    tests = sorted(folder.glob("test*.parquet"))
    if not tests:
        raise UserError(f"{folder} has no test*.parquet beside its training files.")
    (train, names), (test, _) = (
        parquet.read_split(files, ("img", f"{v.prefix}label"), SHAPE[1], v.classes)
        for files in (_parquet_files(folder, v), tests)
    )
    return Dataset(train, test, class_names(names, v.classes))


def _unpacked(folder: Path, v: Variant) -> bool:
    names = (name + suffix for name in (v.train[0], v.test) for suffix in ("", ".bin"))
    return any((folder / name).is_file() for name in names)


def _archives(folder: Path, v: Variant) -> list[Path]:
    return sorted(folder.glob(f"{v.name.lower()}-*.tar.gz"), reverse=True)


def find(task: str, given: Path | None) -> Path:
    """Return the archive that was given, or the folder that holds the data in any form."""
    v = VARIANTS[task]
    if given and given.is_file() and given.name.lower().endswith((".gz", ".tgz")):
        return given

    def has_records(folder: Path) -> bool:
        return _unpacked(folder, v) or bool(_archives(folder, v) or _parquet_files(folder, v))

    def has_images(folder: Path) -> bool:
        return folders.has_splits(folder, v.classes, SHAPE[1])

    advice = (
        f"Put {v.name.lower()}-python.tar.gz (MD5 {v.md5}) from "
        "https://www.cs.toronto.edu/~kriz/cifar.html in ./data, or pass --data. Images of 32x32 "
        f"pixels in train/CLASS/* and test/CLASS/*, with {v.classes} classes, are read too."
    )
    with suppress(MissingDataError):  # records come first, since they are read much faster
        return locate(given, [Path("data")], has_records, v.name, advice)
    return locate(given, [Path("data")], has_images, v.name, advice)


def read(task: str, given: Path | None, workers: int | None) -> Dataset:
    v, found = VARIANTS[task], find(task, given)
    if found.is_file():
        return _from_archive(found, v)
    if _unpacked(found, v):
        return _from_files(lambda name: _read_file(found / name), found, v)
    if _parquet_files(found, v):
        return _from_parquet(found, v)
    if archives := _archives(found, v):
        return _from_archive(archives[0], v)
    return folders.read_at(found, task, SHAPE[1], workers)
