"""Random streams that are pure functions of the seed and the update, so resuming is exact."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dt_cnt.cnt.noise import to_device


def derive(*key: int | str) -> int:
    """Return a seed for the stream that `key` names."""
    digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def generator(*key: int | str, device: torch.device | None = None) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive(*key))


@contextmanager
def seeded(device: torch.device, *key: int | str) -> Iterator[None]:
    """Seed torch's global stream, which dropout and initialisation use, and then put it back."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(derive(*key))
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(derive(*key))
        yield


class Shuffle:
    """Batches of the numbers below `size`. Each pass visits every one once, in a new order."""

    def __init__(self, size: int, name: str, device: torch.device | None = None) -> None:
        self.size, self.name, self.device = size, name, device
        self._order: tuple[tuple[int, int], torch.Tensor] | None = None

    def batch(self, update: int, batch_size: int, seed: int) -> torch.Tensor:
        place, stop, pieces = update * batch_size, (update + 1) * batch_size, []
        while place < stop:
            epoch, offset = divmod(place, self.size)
            if self._order is None or self._order[0] != (seed, epoch):
                order = torch.randperm(self.size, generator=generator(seed, self.name, epoch))
                self._order = (seed, epoch), to_device(order, self.device)
            pieces.append(self._order[1][offset : offset + stop - place])
            place += len(pieces[-1])
        return torch.cat(pieces)
