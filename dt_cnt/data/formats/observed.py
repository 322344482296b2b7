"""From the columns that a policy reads to its observation: one array, or a Dict of them."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dt_cnt.data.formats.columns import blocks, joined
from dt_cnt.data.formats.rows import Rows
from dt_cnt.data.spaces import MASK, Nest, Space, telling

MIN_PICTURE = 16  # pixels a side


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] <= 4 and min(shape[1:3]) >= MIN_PICTURE


class Observed:
    """`parts` is the nest of each part's columns. `wanted` is the environment's space, if any."""

    def __init__(self, rows: Rows, wanted: Space | None, task_keys: dict[str, str]) -> None:
        self.rows, self.found, self.wanted = rows, rows.found, wanted
        self.parts = self._parts(task_keys)
        self.held: dict[str, np.ndarray] = {}  # in time order. Other columns stay in their file
        self.choices: dict[str, Space] = {}
        self.missing: dict[str, int] = {}  # how many of a column's values are
        for role in "observation", "mask", "next_observation":
            for name in rows.roles[role]:
                self._prepare(name, role)

    def _parts(self, task_keys: dict[str, str]) -> Nest:
        names, mask = (self.rows.roles[role] for role in ("observation", "mask"))
        layout, scalar = self.found.layout, len(self.found.columns[names[0]].shape) == 1
        in_dict = mask or names[1:] or (layout.nested and "/" in names[0])
        if not (self.wanted.parts if self.wanted else in_dict or (scalar and self.found.tabular)):
            return names
        keys = [task_keys.get(name, name.removeprefix(layout.prefix)) for name in names]
        slash = "." if len({key.replace("/", ".") for key in keys}) == len(keys) else "%2F"
        parts: dict[str, Any] = {MASK: mask} if mask else {}
        for key, name in zip(keys, names, strict=True):
            path = key.split("/")[1:] if layout.nested and "/" in key else [key.replace("/", slash)]
            reduce(lambda group, k: group.setdefault(k, {}), path[:-1], parts)[path[-1]] = (name,)
        return parts

    def _prepare(self, name: str, role: str) -> None:
        rows, tabular, missing = self.rows, self.found.tabular, 0
        if self.found.columns[name].dtype == object and not self.wanted and role != "mask":
            self.held[name], self.choices[name] = rows.category(name, slice(None))
            missing = np.sum(rows[name] == "")
        elif name in rows.roles["choices"] and not self.wanted:
            self.held[name] = rows.scalars(name, True)
            self.choices[name] = Space.of_choices(self.held[name], name)
        elif tabular or rows.roles["episode"] or rows.roles["time"]:
            values = rows.numeric(name, rows.final if role == "mask" else True)
            values = np.nan_to_num(values, nan=1) if role == "mask" else values
            self.held[name] = values.astype(float) if tabular and values.ndim == 1 else values
        if isinstance(column := self.column(name), np.ndarray):
            self.held[name] = column
        # Arrays that a simulator wrote have no gaps, so a NaN among them is refused later.
        may_lack = role == "observation" and (tabular or not self.wanted)
        if may_lack and column.dtype.kind == "f" and not _is_picture(column.shape):
            missing = sum(np.isnan(column[part]).sum() for part in blocks(column, rows.count))
        if missing == math.prod(column.shape):
            raise self.found.error(f"{name} has no value. Pass --columns ignore={name}")
        self.missing |= {name: int(missing)} if missing and role == "observation" else {}

    def column(self, name: str) -> Any:
        return self.held[name] if name in self.held else self.found.columns[name]

    def read(self, column: Callable[[str], Any], rows: slice, names: Sequence[str]) -> np.ndarray:
        steps = joined([column(name)[rows] for name in names])
        if self.found.layout.nested or steps.dtype.kind != "f" or not _is_picture(steps.shape):
            return steps
        levels = steps.max() > 1 and np.array_equal(steps, steps // 1 % 256)
        return steps.astype(np.uint8) if levels else steps  # Diffusion Policy saves them as floats

    def space(self, parts: Nest, wanted: Space | None) -> Space:
        if wanted and set(wanted.parts) != set(parts if isinstance(parts, dict) else ()):
            return wanted  # which refuses the first episode, and names the keys
        if isinstance(parts, dict):
            spaces = {k: self.space(parts[k], wanted and wanted.parts[k]) for k in sorted(parts)}
            return Space.of_parts(spaces, f"The observations of {self.found.where}")
        if not (space := wanted or self.choices.get(parts[0])):
            steps = self.read(self.column, slice(0, 16), parts)
            steps = telling(self.column(parts[0])) if steps.ndim == 1 else steps
            space = Space.of_steps(steps, f"{parts[0]} of {self.found.where}", False)
        return space.model_copy(update={"gaps": any(name in self.missing for name in parts)})

    def jumps(self, later: dict[str, str]) -> np.ndarray:
        """Mark the steps whose next observation is not the observation of the step after."""
        found = np.zeros(self.rows.count, bool)
        for now, after in (map(self.column, pair) for pair in later.items()):
            if now.shape != after.shape:
                raise self.found.error("the next observations should have the observations' shape")
            coarser = min(now.dtype, after.dtype, key=lambda x: (x.kind != "f", x.itemsize))
            for part in blocks(now, len(found) - 1):
                a = now[part.start + 1 : part.stop + 1].astype(coarser)
                b = after[part].astype(coarser)
                found[part] |= ((a < b) | (a > b)).reshape(len(a), -1).any(1)  # NaN is no jump
        return found[self.rows.steps]
