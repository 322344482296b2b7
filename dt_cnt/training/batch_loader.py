"""One process's share of each update's windows and hints, on its device."""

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

MicroBatch = tuple[Any, Hint | None, Tensor]  # with its hint, and the divisor of the update's loss


class BatchLoader:
    def __init__(
        self,
        windows: Windows,
        settings: RlSettings,
        spec: Spec,
        share: slice,
        device: torch.device,
        updates: int,
    ) -> None:
        self.windows, self.settings, self.share, self.device = windows, settings, share, device
        self.updates, self.spec = updates, spec
        gpu, place = device.type == "cuda", settings.data.kept_in
        wanted = place == "device" or (place == "auto" and gpu)
        moved = wanted and windows.move(device)
        if wanted and not moved:
            say(f"The data does not fit on {device}, so each batch is prefetched.")
        prefetch = not moved and (wanted or gpu or settings.data.prefetch)
        self._ahead = Prefetcher(self._whole, device) if prefetch else None
        self._coders = {d: ActionCoder(spec).to(d) for d in (windows.device, device)}
        self._last: tuple[int | None, Any] = None, None
        self._recipe = spec.target.coded(settings.cnt)

    def coded(self, actions: Tensor, device: torch.device) -> Tensor:
        return self._coders[device].encode(actions) if self.spec.continuous else actions

    def batch(self, windows: Windows, fields: dict[str, Nest]) -> Any:
        """Put a batch together on the device, with its actions in the model's units."""
        fields = mapped(lambda field: field.to(self.device), fields)
        for part in (fields, fields.get("now", {}), fields.get("later", {})):
            for name in part.keys() & {"actions", "targets"}:
                part[name] = self.coded(part[name], self.device)
        return windows.assemble(fields)

    def sample(self, count: int, size: int) -> Iterator[Any]:
        """Yield up to `count` evenly spaced windows, in batches of that size."""
        total, count = len(self.windows), min(count, len(self.windows))
        for indices in (torch.arange(count, device=self.windows.device) * total // count).split(
            size
        ):
            yield self.batch(self.windows, self.windows.fields(indices))

    def _draw(self, update: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the global count of real actions, and this share's windows and hint.

        All are drawn for the global batch, so that splitting it changes nothing.
        """
        train = self.settings.train
        indices = self.windows.indices(update, train.batch_size, train.seed)
        actions, mask = self.windows.labels(indices)
        hint: dict[str, Tensor] = {}
        if self._recipe.conditional:
            target = self.spec.target.dense(self.coded(actions, self.windows.device)).flatten(2)
            stream = generator(train.seed, "hint", update)
            whole = training_hint(target, self._recipe, update / self.updates, stream)
            hint = {name: part[self.share] for name, part in zip("ty", whole or (), strict=True)}
        return mask.sum().clamp(min=1), indices[self.share], hint

    def _whole(self, update: int) -> list[Nest]:
        count, indices, hint = self._draw(update)
        return [count, self.windows.fields(indices), hint]

    def parts(self, update: int, parts: Sequence[slice]) -> Iterator[MicroBatch]:
        """Yield each micro-batch. An update's phases all get the same ones."""
        if self._last[0] == update:
            yield self._last[1]
            return
        count, chosen, hint = self._ahead(update) if self._ahead else self._draw(update)
        for part in parts:
            own = mapped(lambda whole, rows=part: whole[rows], {"chosen": chosen, "hint": hint})
            # Gathered part by part, the frames are still in the cache when they are used.
            fields = own["chosen"] if self._ahead else self.windows.fields(own["chosen"])
            shown = Hint(*(x.to(self.device) for x in own["hint"].values())) if hint else None
            found = self.batch(self.windows, fields), shown, count
            self._last = update if len(parts) == 1 else None, found
            yield found
