"""Draws each update's batch of windows and its CNT hints, and moves them to the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dt_cnt.cnt.noise import Hint, training_hint
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.data.windows import Windows
from dt_cnt.engine.runner import Prefetcher
from dt_cnt.models.spec import ActionCoder, Spec
from dt_cnt.progress import say
from dt_cnt.runtime.seeds import generator
from dt_cnt.settings.rl import RlSettings

MicroBatch = tuple[Any, Hint | None, Tensor]  # with its hint, and the batch's unpadded steps


class BatchLoader:
    def __init__(
        self,
        windows: Windows,
        settings: RlSettings,
        spec: Spec,
        share: slice,  # this process's part of each batch
        device: torch.device,
        updates: int,
    ) -> None:
        self.windows, self.settings, self.share, self.device = windows, settings, share, device
        self.updates, self.spec = updates, spec
        gpu, kept_in = device.type == "cuda", settings.data.kept_in
        wanted_on_device = kept_in == "device" or (kept_in == "auto" and gpu)
        on_device = wanted_on_device and windows.move(device)
        if wanted_on_device and not on_device:
            say(f"The data does not fit on {device}, so each batch is prefetched.")
        prefetch = not on_device and (wanted_on_device or gpu or settings.data.prefetch)
        self._prefetcher = Prefetcher(self._draw_and_gather, device) if prefetch else None
        self._coders = {d: ActionCoder(spec).to(d) for d in (windows.device, device)}
        self._last: tuple[int | None, Any] = None, None  # an update's phases share one batch
        self._recipe = spec.target.coded(settings.cnt)

    def _draw(self, update: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the count of unpadded steps, and this process's window indices and hints.

        All are drawn for the whole batch, so that splitting it changes nothing.
        """
        train = self.settings.train
        indices = self.windows.indices(update, train.batch_size, train.seed)
        actions, mask = self.windows.labels(indices)
        hint: dict[str, Tensor] = {}
        if self._recipe.conditional:
            # CNT: code each action as a vector (B, K, A), and add noise to it in cnt/noise.py.
            clean = self.spec.target.dense(self.coded(actions, self.windows.device)).flatten(2)
            stream = generator(train.seed, "hint", update)
            noisy = training_hint(clean, self._recipe, update / self.updates, stream)
            hint = {"t": noisy.t[self.share], "y": noisy.y[self.share]} if noisy else {}
        return mask.sum().clamp(min=1), indices[self.share], hint

    def _draw_and_gather(self, update: int) -> list[Nest]:
        count, indices, hint = self._draw(update)
        return [count, self.windows.fields(indices), hint]

    def micro_batches(self, update: int, slices: Sequence[slice]) -> Iterator[MicroBatch]:
        if self._last[0] == update:
            yield self._last[1]
            return
        count, windows, hint = self._prefetcher(update) if self._prefetcher else self._draw(update)
        for rows in slices:
            part = mapped(lambda whole, rows=rows: whole[rows], {"windows": windows, "hint": hint})
            # Gathering a micro-batch at a time keeps its frames in the CPU's cache.
            fields = part["windows"] if self._prefetcher else self.windows.fields(part["windows"])
            part_hint = Hint(*(x.to(self.device) for x in part["hint"].values())) if hint else None
            micro_batch = self.batch(self.windows, fields), part_hint, count
            self._last = update if len(slices) == 1 else None, micro_batch
            yield micro_batch

    def coded(self, actions: Tensor, device: torch.device) -> Tensor:
        """Convert continuous actions to the model's units, which run from about -1 to 1."""
        return self._coders[device].encode(actions) if self.spec.continuous else actions

    def batch(self, windows: Windows, fields: dict[str, Nest]) -> Any:
        """Put a batch together on the device, with its actions in the model's units."""
        fields = mapped(lambda field: field.to(self.device), fields)
        for part in (fields, fields.get("now", {}), fields.get("later", {})):
            for name in part.keys() & {"actions", "targets"}:
                part[name] = self.coded(part[name], self.device)
        return windows.assemble(fields)

    def sample(self, count: int, batch_size: int) -> Iterator[Any]:
        """Yield up to `count` evenly spaced windows, in batches."""
        total, count = len(self.windows), min(count, len(self.windows))
        indices = torch.arange(count, device=self.windows.device) * total // count
        for part in indices.split(batch_size):
            yield self.batch(self.windows, self.windows.fields(part))
