"""Remembering what a fixed function gave for each example, since training sees each many times."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest as digest

CAPACITY = 200_000  # examples; the oldest is forgotten first


class Memo:
    """Examples are recognised by a 64-bit hash of their bytes.

    The results share one ring buffer. As separate arrays, they would fragment the heap between the
    activations of the updates, and so take five times the memory.
    """

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}  # for each hash, its row in the buffer
        self._hashes, self._results = np.empty(0, np.uint64), np.empty(0)
        self._next_row = 0

    def __call__(
        self, function: Callable[[Tensor], Tensor], batch: Tensor, *state: Tensor
    ) -> Tensor:
        """Return function(batch), which may depend only on each example and on `state`."""
        salt = digest(b"".join(tensor.numpy().tobytes() for tensor in state))
        hashes = [digest(example.ravel().data, salt) for example in batch.numpy()]
        rows = np.array([self._rows.get(one, -1) for one in hashes])
        if not len(new := (rows < 0).nonzero()[0]):
            return torch.from_numpy(self._results[rows])
        computed = function(batch[new]).numpy()
        if not self._rows:
            self._hashes = np.empty(CAPACITY, np.uint64)
            self._results = np.empty((CAPACITY, *computed.shape[1:]), computed.dtype)
        results = self._results[rows]
        results[new] = computed
        for i in new:
            if hashes[i] not in self._rows:  # a batch may hold an example twice
                self._remember(hashes[i], results[i])
        return torch.from_numpy(results)

    def _remember(self, example_hash: int, result: np.ndarray) -> None:
        row, capacity = self._next_row, len(self._hashes)
        if len(self._rows) == capacity:
            del self._rows[int(self._hashes[row])]
        self._rows[example_hash], self._hashes[row], self._results[row] = row, example_hash, result
        self._next_row = (row + 1) % capacity
