"""One process's share of each update's windows and hints, on its device."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dt_cnt.cnt.noise import Hint, training_hint
from dt_cnt.cnt.targets import Classes
from dt_cnt.data.windows import Batch, Windows, stacked
from dt_cnt.engine.runner import Prefetcher
from dt_cnt.engine.seeds import generator
from dt_cnt.progress import say
from dt_cnt.rl.settings import RlSettings


class Feed:
    def __init__(
        self,
        windows: Windows,
        settings: RlSettings,
        target: Classes,
        share: slice,
        device: torch.device,
        updates: int,
    ) -> None:
        self.updates, self.target = updates, target
        self.windows, self.settings, self.share, self.device = windows, settings, share, device
        gpu, place = device.type == "cuda", settings.data.kept_in
        wanted = place == "device" or (place == "auto" and gpu)
        moved = wanted and windows.move(device)
        if wanted and not moved:
            say(f"The frames do not fit on {device}, so each batch is prefetched.")
        prefetch = not moved and (wanted or gpu or settings.data.prefetch)
        self._ahead = Prefetcher(self._whole, device) if prefetch else None

    def _draw(self, update: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the global count of real actions, and this share's windows and hint.

        All are drawn for the global batch, so that splitting it changes nothing.
        """
        train, cnt = self.settings.train, self.settings.cnt
        indices = self.windows.indices(update, train.batch_size, train.seed)
        actions, mask = self.windows.labels(indices)
        stream = generator(train.seed, "hint", update)
        hint = training_hint(self.target.dense(actions), cnt, update / self.updates, stream)
        return mask.sum(), indices[self.share], [part[self.share] for part in hint or ()]

    def _whole(self, update: int) -> list[Tensor]:
        count, indices, hint = self._draw(update)
        return [count, *self.windows.fields(indices), *hint]

    def parts(
        self, update: int, parts: Iterable[slice]
    ) -> Iterator[tuple[Batch, Hint | None, Tensor]]:
        """Yield each micro-batch with its hint, and the divisor of the update's loss."""
        if self._ahead:
            count, *rest = self._ahead(update)
            whole, hint = rest[: len(Batch._fields)], rest[len(Batch._fields) :]
        else:
            count, indices, hint = self._draw(update)
        for part in parts:
            # Gathered part by part, the frames are still in the cache when they are used.
            fields = [f[part] for f in whole] if self._ahead else self.windows.fields(indices[part])
            batch = stacked(*(field.to(self.device) for field in fields))
            yield batch, Hint(hint[0][part], hint[1][part]) if hint else None, count
