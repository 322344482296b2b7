"""Building the observation, which is one array or a Dict, from the columns that are observed."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dt_cnt.data.formats.columns import blocks, side_by_side
from dt_cnt.data.formats.rows import Rows
from dt_cnt.data.spaces import MASK, Nest, Space, space_sample

MIN_PICTURE = 16  # pixels a side


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] <= 4 and min(shape[1:3]) >= MIN_PICTURE


class ObservationReader:
    """`parts` is the nest of each entry's columns. `wanted` is the environment's space, if any."""

    def __init__(self, rows: Rows, wanted: Space | None, task_keys: dict[str, str]) -> None:
        self.rows, self.recording, self.wanted = rows, rows.recording, wanted
        self.parts = self._parts(task_keys)
        self.is_dict = isinstance(self.parts, dict)
        self.loaded: dict[str, Any] = {}  # in time order. Other columns stay in the file
        self.choices: dict[str, Space] = {}  # the space of each categorical column
        self.missing: dict[str, int] = {}  # the number of missing values in each column
        for role in "observation", "mask", "next_observation":
            for name in rows.roles[role]:
                self._prepare(name, role)

    def _parts(self, task_keys: dict[str, str]) -> Nest:
        names, mask = (self.rows.roles[role] for role in ("observation", "mask"))
        layout, scalar = self.recording.layout, len(self.recording.columns[names[0]].shape) == 1
        in_dict = mask or names[1:] or (layout.nested and "/" in names[0])
        in_dict = in_dict or (scalar and self.recording.tabular)
        if not (self.wanted.parts if self.wanted else in_dict):
            if names[1:] and set(names) & set(self.recording.cameras):
                raise self.recording.error("a camera and other columns cannot make up one Box")
            return names
        keys = [task_keys.get(name, name.removeprefix(layout.prefix)) for name in names]
        slash = "." if len({key.replace("/", ".") for key in keys}) == len(keys) else "%2F"
        parts: dict[str, Any] = {MASK: mask} if mask else {}
        for key, name in zip(keys, names, strict=True):
            path = key.split("/")[1:] if layout.nested and "/" in key else [key.replace("/", slash)]
            reduce(lambda group, k: group.setdefault(k, {}), path[:-1], parts)[path[-1]] = (name,)
        return parts

    def _prepare(self, name: str, role: str) -> None:
        rows, tabular, missing = self.rows, self.recording.tabular, 0
        if self.recording.columns[name].dtype == object and not self.wanted and role != "mask":
            self.loaded[name], self.choices[name] = rows.category(name, rows[name], slice(None))
            missing = np.sum(rows[name] == "")
        elif name in rows.roles["choices"] and not self.wanted:
            self.loaded[name] = rows.scalars(name, True)
            self.choices[name] = Space.of_choices(self.loaded[name], name)
        elif tabular or rows.roles["episode"] or rows.roles["time"]:
            values = rows.numeric(name, rows.final if role == "mask" else True)
            values = np.nan_to_num(values, nan=1) if role == "mask" else values
            self.loaded[name] = values.astype(float) if tabular and values.ndim == 1 else values
        column = self.column(name)
        if isinstance(column, np.ndarray) or name in self.recording.cameras:  # needs no open file
            self.loaded[name] = column
        # A simulator's arrays have no missing values, so a NaN in them is refused later.
        may_be_missing = role == "observation" and (tabular or not self.wanted)
        if may_be_missing and column.dtype.kind == "f" and not _is_picture(column.shape):
            missing = sum(np.isnan(column[part]).sum() for part in blocks(column, rows.count))
        if missing == math.prod(column.shape):
            raise self.recording.error(f"{name} has no value. Pass --columns ignore={name}")
        self.missing |= {name: int(missing)} if missing and role == "observation" else {}

    def column(self, name: str) -> Any:
        return self.loaded[name] if name in self.loaded else self.recording.columns[name]

    def read(self, column: Callable[[str], Any], rows: slice, names: Sequence[str]) -> np.ndarray:
        steps = side_by_side([column(name)[rows] for name in names])
        if self.recording.layout.nested or steps.dtype.kind != "f" or not _is_picture(steps.shape):
            return steps
        pixels = steps.max() > 1 and np.array_equal(steps, steps // 1 % 256)
        return steps.astype(np.uint8) if pixels else steps  # Diffusion Policy saves them as floats

    def space(self, parts: Nest, wanted: Space | None) -> Space:
        if wanted and set(wanted.parts) != set(parts if isinstance(parts, dict) else ()):
            return wanted  # validating the first episode will then fail, and name the keys
        if isinstance(parts, dict):
            spaces = {k: self.space(parts[k], wanted and wanted.parts[k]) for k in sorted(parts)}
            what = f"The observations of {self.recording.where}"
            return Space.build(what, kind="dict", parts=spaces)
        if parts[0] in self.recording.cameras:
            space = self.column(parts[0]).space
            if wanted and (wanted.kind, wanted.shape) != ("image", space.camera):
                how = f"is {space}, but the environment gives {wanted}"
                raise self.recording.error(f"the camera {parts[0]} {how}")
        elif not (space := wanted or self.choices.get(parts[0])):
            steps = self.read(self.column, slice(0, 16), parts)
            steps = space_sample(self.column(parts[0])) if steps.ndim == 1 else steps
            space = Space.of_steps(steps, f"{parts[0]} of {self.recording.where}", False)
        return space.model_copy(update={"gaps": any(name in self.missing for name in parts)})

    def jumps(self, later: dict[str, str]) -> np.ndarray:
        """Return which steps have a next observation that differs from the next row's."""
        jumps = np.zeros(self.rows.count, bool)
        for now, after in (map(self.column, pair) for pair in later.items()):
            if now.shape != after.shape:
                raise self.recording.error("observations and next observations differ in shape")
            coarser = min(now.dtype, after.dtype, key=lambda x: (x.kind != "f", x.itemsize))
            for part in blocks(now, len(jumps) - 1):
                a = now[part.start + 1 : part.stop + 1].astype(coarser)
                b = after[part].astype(coarser)
                jumps[part] |= ((a < b) | (a > b)).reshape(len(a), -1).any(1)  # NaN is no jump
        return jumps[self.rows.steps]
