"""Remembering what a fixed function gave for each example, since training sees each many times."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest as digest

CAPACITY = 250_000  # examples; the oldest is forgotten first


class Memo:
    """Examples are recognised by a 64-bit hash of their bytes."""

    def __init__(self) -> None:
        self._results: OrderedDict[int, np.ndarray] = OrderedDict()

    def __call__(
        self, function: Callable[[Tensor], Tensor], batch: Tensor, *state: Tensor
    ) -> Tensor:
        """Return function(batch), which may depend only on each example and on `state`."""
        salt = digest(b"".join(tensor.numpy().tobytes() for tensor in state))
        keys = [digest(example.ravel().data, salt) for example in batch.numpy()]
        if new := [i for i, key in enumerate(keys) if key not in self._results]:
            for i, result in zip(new, function(batch[new]).numpy(), strict=True):
                self._results[keys[i]] = result
        results = np.stack([self._results[key] for key in keys])
        while len(self._results) > CAPACITY:
            self._results.popitem(last=False)
        return torch.from_numpy(results)
