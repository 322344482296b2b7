"""The two kinds of training or test split: images in memory, and images streamed from files."""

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

from dt_cnt.cnt.noise import to_device
from dt_cnt.files import CACHE, atomic, file_hash, stamp
from dt_cnt.progress import Progress
from dt_cnt.runtime.limits import cores
from dt_cnt.vision.images import centre_crop, open_image, random_crop

TEST_CROP = 0.875  # a streamed test image is cropped to this share of its shorter side
PREFETCH = 3  # batches that are read ahead
MAX_CHECKED, SAMPLE_CHECKED = 50_000, 5000  # see `Streamed.check`


class Examples(NamedTuple):
    images: Tensor  # (B, C, H, W) uint8
    labels: Tensor  # (B,) class indices, or (B, heads) of 0 and 1
    questions: Tensor | None  # (B, Q)


# A batch's example indices, and a seed for each random crop. Without seeds, crops are central.
BatchRequest = tuple[Tensor, Sequence[tuple[int, int]] | None]
Batches = Generator[Examples, None, None]


@dataclass(frozen=True)
class Resident:
    """Images in memory. Each has one example or, in Sort-of-CLEVR, 30 consecutive ones."""

    images: Tensor
    labels: Tensor
    questions: Tensor | None = None

    @classmethod
    def of(
        cls, images: np.ndarray, labels: np.ndarray, questions: np.ndarray | None = None
    ) -> Self:
        encoded = None if questions is None else torch.from_numpy(questions)
        pixels = torch.from_numpy(np.require(images, requirements=("C", "W")))
        return cls(pixels, torch.from_numpy(labels.astype(np.int64)), encoded)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_images(self) -> int:
        return len(self.images)

    def to(self, device: torch.device) -> "Resident":
        questions = None if self.questions is None else self.questions.to(device)
        return Resident(self.images.to(device), self.labels.to(device), questions)

    def subset(self, images: Tensor) -> "Resident":
        def rows(column: Tensor) -> Tensor:
            return column.unflatten(0, (self.num_images, -1))[images].flatten(0, 1)

        questions = None if self.questions is None else rows(self.questions)
        return Resident(self.images[images], rows(self.labels), questions)

    def fingerprint(self) -> bytes:
        digest = hashlib.sha256(self.images.contiguous().numpy().data)
        digest.update(self.labels.numpy().tobytes())
        return digest.digest()

    def batches(self, requests: Iterable[BatchRequest]) -> Batches:
        for indices, _ in requests:
            rows = to_device(indices, self.images.device)
            images = self.images.index_select(0, rows // (len(self) // self.num_images))
            questions = None if self.questions is None else self.questions[rows]
            yield Examples(images, self.labels[rows], questions)


@dataclass(frozen=True)
class Streamed:
    """Image files, read ahead by threads: Pillow decodes and resizes without the GIL."""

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
        """Hash the labels, and every file's name and bytes. A large set's hash is cached."""
        names = b"/".join(os.fsencode(os.path.basename(path)) for path in self.paths)
        digest = hashlib.sha256(hashlib.sha256(names + self.labels.numpy().tobytes()).digest())
        cached = CACHE / f"images-{stamp(self.paths)[:16]}-{digest.hexdigest()[:8]}.sha256"
        if cached.exists():
            return cached.read_bytes()
        with Progress("Reading", len(self), "images") as progress:
            for path in self.paths:
                digest.update(bytes.fromhex(file_hash(path)))
                progress.advance()
        if len(self) > SAMPLE_CHECKED:
            with atomic(cached) as temporary:
                temporary.write_bytes(digest.digest())
        return digest.digest()

    def _read(self, index: int, seed: tuple[int, int] | None, share: float) -> np.ndarray:
        image = open_image(Path(self.paths[index]), 3)
        if seed is None:
            return centre_crop(image, self.size, share)
        return random_crop(image, self.size, np.random.default_rng(seed))

    def batches(self, requests: Iterable[BatchRequest], share: float = TEST_CROP) -> Batches:
        pending: deque[tuple[Tensor, list[Future[np.ndarray]]]] = deque()

        def oldest() -> Examples:
            indices, jobs = pending.popleft()
            images = torch.from_numpy(np.stack([job.result() for job in jobs]))
            return Examples(
                to_device(images, self.device), to_device(self.labels[indices], self.device), None
            )

        pool = ThreadPoolExecutor(self.workers or cores())
        try:
            for indices, seeds in requests:
                pairs = zip_longest(indices.tolist(), seeds or ())
                pending.append((indices, [pool.submit(self._read, *pair, share) for pair in pairs]))
                if len(pending) > PREFETCH:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _read_all(self, label: str, indices: Tensor) -> Batches:
        requests = ((part, None) for part in indices.split(64))
        with Progress(label, len(indices), "images") as progress:
            for batch in self.batches(requests, 1.0):
                yield batch
                progress.advance(len(batch.labels))

    def check(self) -> None:
        """Decode the files, or a sample of a large set, to find damaged ones before training."""
        count = len(self) if len(self) <= MAX_CHECKED else SAMPLE_CHECKED
        for _ in self._read_all("Checking", torch.arange(count) * len(self) // count):
            pass

    def loaded(self) -> Resident:
        batches = self._read_all("Loading", torch.arange(len(self)))
        return Resident(torch.cat([batch.images for batch in batches]), self.labels)


Split = Resident | Streamed


class Dataset(NamedTuple):
    train: Split
    test: Split | None  # None if the user's folder has no validation images
    classes: tuple[str, ...]


def class_names(names: object, count: int) -> tuple[str, ...]:
    """Return the names that a data set's file gave, or numbers if they are missing or repeat."""
    if isinstance(names, list) and len(set(map(str, names))) == len(names) == count:
        return tuple(map(str, names))
    return tuple(map(str, range(count)))
