"""Reading CIFAR-10 and CIFAR-100 from pickles, binary records, parquet or image folders."""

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
MAX_BYTES = 1 << 30  # the largest file or unpacked archive; the real ones are under 0.2 GB


class Variant(NamedTuple):
    name: str
    classes: int
    train: tuple[str, ...]  # the pickles' names; the binary files add .bin
    test: str
    meta: str  # the pickle that has the class names
    names_file: str  # the text file that has them in the binary version
    prefix: str  # CIFAR-100's keys are `fine_labels` and `fine_label_names`, and so on
    md5: str  # the checksum of the Python version's archive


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
Shard = tuple[np.ndarray, np.ndarray]  # images (N, 3, 32, 32) and labels (N,)


def _checked_shard(images: Any, labels: Any, cifar: Variant, name: object) -> Shard:
    is_table = isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.ndim == 2
    if not is_table or images.shape[1] != PIXELS or not len(images):
        raise UserError(f"{name} does not hold {cifar.name}'s images, of {PIXELS:,} bytes each.")
    listed = labels.tolist() if isinstance(labels, np.ndarray) else labels
    one_each = isinstance(listed, list) and len(listed) == len(images)
    if not one_each or not all(label in range(cifar.classes) for label in listed):
        raise UserError(f"{name} should hold {len(images):,} labels from 0 to {cifar.classes - 1}.")
    return images.reshape(-1, *SHAPE), np.array(listed)


def _from_files(get: Callable[[str], bytes | None], where: Path, cifar: Variant) -> Dataset:
    """Read the Python or the binary version. `get` returns a file's bytes, if it exists."""
    binary = any(get(f"{name}.bin") is not None for name in (cifar.test, cifar.train[0]))

    def read_shard(name: str) -> Shard:
        name += ".bin" if binary else ""
        data, path, label_bytes = get(name), where / name, 1 + bool(cifar.prefix)
        if data is None:
            raise UserError(f"{path} is missing, so this is not a whole copy of {cifar.name}.")
        if not binary:
            content = pickles.load(data, path, dict)
            labels = content.get(f"{cifar.prefix}labels")
            return _checked_shard(content.get("data"), labels, cifar, path)
        if len(data) % (label_bytes + PIXELS):
            raise UserError(f"{path} is truncated, or not a file of {cifar.name}'s records.")
        records = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + PIXELS)
        return _checked_shard(records[:, label_bytes:], records[:, label_bytes - 1], cifar, path)

    names: Any = None
    if meta := get(cifar.names_file if binary else cifar.meta):
        if binary:
            names = meta.decode("utf-8-sig", "replace").split()
        else:
            names = pickles.load(meta, where / cifar.meta, dict).get(f"{cifar.prefix}label_names")
    images, labels = zip(*map(read_shard, cifar.train), strict=True)
    train = Resident.of(np.concatenate(images), np.concatenate(labels))
    return Dataset(train, Resident.of(*read_shard(cifar.test)), class_names(names, cifar.classes))


def _read_file(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB.")
    return path.read_bytes()


def _from_archive(path: Path, cifar: Variant) -> Dataset:
    """Read a .tar.gz archive into memory. Nothing is unpacked to disk."""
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
    return _from_files(members.get, path, cifar)


def _parquet_files(folder: Path, cifar: Variant) -> list[Path]:
    return parquet.training_files(folder, ("img", f"{cifar.prefix}label"), SHAPE[1])


def _from_parquet(folder: Path, cifar: Variant) -> Dataset:
    tests = sorted(folder.glob("test*.parquet"))
    if not tests:
        raise UserError(f"{folder} has no test*.parquet beside its training files.")
    (train, names), (test, _) = (
        parquet.read_split(files, ("img", f"{cifar.prefix}label"), SHAPE[1], cifar.classes)
        for files in (_parquet_files(folder, cifar), tests)
    )
    return Dataset(train, test, class_names(names, cifar.classes))


def _unpacked(folder: Path, cifar: Variant) -> bool:
    names = (name + suffix for name in (cifar.train[0], cifar.test) for suffix in ("", ".bin"))
    return any((folder / name).is_file() for name in names)


def _archives(folder: Path, cifar: Variant) -> list[Path]:
    return sorted(folder.glob(f"{cifar.name.lower()}-*.tar.gz"), reverse=True)


def find(task: str, given: Path | None) -> Path:
    """Return the archive that was given, or the folder that holds the data in any form."""
    cifar = VARIANTS[task]
    if given and given.is_file() and given.name.lower().endswith((".gz", ".tgz")):
        return given

    def has_records(folder: Path) -> bool:
        return any(form(folder, cifar) for form in (_unpacked, _archives, _parquet_files))

    def has_images(folder: Path) -> bool:
        return folders.has_splits(folder, cifar.classes, SHAPE[1])

    advice = (
        f"Put {cifar.name.lower()}-python.tar.gz (MD5 {cifar.md5}) from "
        "https://www.cs.toronto.edu/~kriz/cifar.html in ./data, or pass --data. Images of 32x32 "
        f"pixels in train/CLASS/* and test/CLASS/*, with {cifar.classes} classes, are read too."
    )
    with suppress(MissingDataError):  # records come first, since they are read much faster
        return locate(given, [Path("data")], has_records, cifar.name, advice)
    return locate(given, [Path("data")], has_images, cifar.name, advice)


def read(task: str, given: Path | None, workers: int | None) -> Dataset:
    cifar, location = VARIANTS[task], find(task, given)
    if location.is_file():
        return _from_archive(location, cifar)
    if _unpacked(location, cifar):
        return _from_files(lambda name: _read_file(location / name), location, cifar)
    if _parquet_files(location, cifar):
        return _from_parquet(location, cifar)
    if archives := _archives(location, cifar):
        return _from_archive(archives[0], cifar)
    return folders.read(location, task, SHAPE[1], workers)
