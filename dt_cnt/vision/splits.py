"""A split of a data set, in memory or in files, and how batches come out of it."""

import hashlib
import os
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dt_cnt.cnt.noise import send
from dt_cnt.files import CACHE, atomic, file_hash, stamp
from dt_cnt.progress import Progress
from dt_cnt.runtime.limits import cores
from dt_cnt.vision.images import centre_crop, open_image, random_crop

TEST_CROP = 0.875  # of a streamed image's shorter side
PREFETCH = 3  # batches
MAX_CHECKED, SAMPLE_CHECKED = 50_000, 5000  # files of a split: all up to that many, else a sample


class Examples(NamedTuple):
    images: Tensor  # (B, C, H, W) uint8
    labels: Tensor  # (B,) class indices, or (B, heads) of 0 and 1
    questions: Tensor | None  # (B, Q)


# The examples of a batch, and a seed for each one's random crop; None for the central crop.
Order = tuple[Tensor, Sequence[tuple[int, int]] | None]
Batches = Generator[Examples, None, None]


@dataclass(frozen=True)
class Resident:
    """Images that live on the device. Each has the same number of examples, in a row."""

    images: Tensor
    labels: Tensor
    questions: Tensor | None = None

    @classmethod
    def of(
        cls, images: np.ndarray, labels: np.ndarray, questions: np.ndarray | None = None
    ) -> Self:
        asked = None if questions is None else torch.from_numpy(questions)
        pixels = torch.from_numpy(np.require(images, requirements=("C", "W")))
        return cls(pixels, torch.from_numpy(labels.astype(np.int64)), asked)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_images(self) -> int:
        return len(self.images)

    def to(self, device: torch.device) -> "Resident":
        asked = None if self.questions is None else self.questions.to(device)
        return Resident(self.images.to(device), self.labels.to(device), asked)

    def subset(self, images: Tensor) -> "Resident":
        def rows(column: Tensor) -> Tensor:
            return column.unflatten(0, (self.num_images, -1))[images].flatten(0, 1)

        asked = None if self.questions is None else rows(self.questions)
        return Resident(self.images[images], rows(self.labels), asked)

    def fingerprint(self) -> bytes:
        digest = hashlib.sha256(self.images.contiguous().numpy().data)
        digest.update(self.labels.numpy().tobytes())
        return digest.digest()

    def batches(self, orders: Iterable[Order]) -> Batches:
        for indices, _ in orders:
            rows = send(indices, self.images.device)
            images = self.images.index_select(0, rows // (len(self) // self.num_images))
            asked = None if self.questions is None else self.questions[rows]
            yield Examples(images, self.labels[rows], asked)


@dataclass(frozen=True)
class Streamed:
    """Image files, read ahead by threads: Pillow decodes and resizes outside Python's lock."""

    paths: Sequence[str]
    labels: Tensor
    size: int
    workers: int | None = None
    device: torch.device | None = None

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def num_images(self) -> int:
        return len(self.paths)

    def to(self, device: torch.device) -> "Streamed":
        return replace(self, device=device)

    def subset(self, images: Tensor) -> "Streamed":
        paths = [self.paths[index] for index in images.tolist()]
        return replace(self, paths=paths, labels=self.labels[images])

    def fingerprint(self) -> bytes:
        """Hash the labels, and every file's name and bytes. A large set is read only once."""
        names = b"/".join(os.fsencode(os.path.basename(path)) for path in self.paths)
        total = hashlib.sha256(hashlib.sha256(names + self.labels.numpy().tobytes()).digest())
        known = CACHE / f"images-{stamp(self.paths)[:16]}-{total.hexdigest()[:8]}.sha256"
        if known.exists():
            return known.read_bytes()
        with Progress("Reading", len(self), "images") as progress:
            for path in self.paths:
                total.update(bytes.fromhex(file_hash(path)))
                progress.advance()
        if len(self) > SAMPLE_CHECKED:
            with atomic(known) as temporary:
                temporary.write_bytes(total.digest())
        return total.digest()

    def _checked(self) -> Tensor:
        """Return every file, or an even sample of a set like ImageNet, so that it starts soon."""
        count = len(self) if len(self) <= MAX_CHECKED else SAMPLE_CHECKED
        return torch.arange(count) * len(self) // count

    def _read(self, index: int, seed: tuple[int, int] | None, share: float) -> np.ndarray:
        image = open_image(Path(self.paths[index]), 3)
        if seed is None:
            return centre_crop(image, self.size, share)
        return random_crop(image, self.size, np.random.default_rng(seed))

    def _sent(self, tensor: Tensor) -> Tensor:
        if self.device is None or self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def batches(self, orders: Iterable[Order], share: float = TEST_CROP) -> Batches:
        ahead: deque[tuple[Tensor, list[Future[np.ndarray]]]] = deque()

        def oldest() -> Examples:
            indices, jobs = ahead.popleft()
            images = torch.from_numpy(np.stack([job.result() for job in jobs]))
            return Examples(self._sent(images), self._sent(self.labels[indices]), None)

        pool = ThreadPoolExecutor(self.workers or cores())
        try:
            for indices, seeds in orders:
                pairs = zip_longest(indices.tolist(), seeds or ())
                ahead.append((indices, [pool.submit(self._read, *pair, share) for pair in pairs]))
                if len(ahead) > PREFETCH:
                    yield oldest()
            while ahead:
                yield oldest()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _read_all(self, label: str, indices: Tensor) -> Batches:
        orders = ((part, None) for part in indices.split(64))
        with Progress(label, len(indices), "images") as progress:
            for batch in self.batches(orders, 1.0):
                yield batch
                progress.advance(len(batch.labels))

    def check(self) -> None:
        """Read the files once, so that a damaged one is named before training starts."""
        deque(self._read_all("Checking", self._checked()), maxlen=0)

    def loaded(self) -> Resident:
        batches = self._read_all("Loading", torch.arange(len(self)))
        return Resident(torch.cat([batch.images for batch in batches]), self.labels)


Split = Resident | Streamed


class Dataset(NamedTuple):
    train: Split
    test: Split | None  # None where the user's folder has no validation images
    classes: tuple[str, ...]


def class_names(names: object, count: int) -> tuple[str, ...]:
    """Return the names that a data set's file gave, or numbers if they are missing or repeat."""
    if isinstance(names, list) and len(set(map(str, names))) == len(names) == count:
        return tuple(map(str, names))
    return tuple(map(str, range(count)))
