"""A record of which columns of the user's data were used, and in which role."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dt_cnt.data.spaces import Nest, Space, leaves
from dt_cnt.errors import UserError
from dt_cnt.settings.common import Section

MAX_LISTED = 30  # column names of one role in a message


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


class ColumnUse(Section):
    roles: dict[str, tuple[str, ...]]  # the columns that have each role
    # The columns that are concatenated to make each entry of the observation, by the entry's path,
    # such as "/arm". The path is "" if the observation is not a Dict.
    parts: dict[str, tuple[str, ...]]
    left_out: tuple[str, ...] = ()
    tasks: dict[int, str] = {}  # if LeRobot's `task` is observed, its text for each `task_index`

    def lines(self) -> list[str]:
        used = "; ".join(f"{role}: {_listed(names)}" for role, names in self.roles.items())
        rest = [f"Columns left out: {_listed(self.left_out)}."] if self.left_out else []
        return [f"Columns used: {used}.", *rest]

    def _task(self, index: Any) -> str:
        if np.size(index) != 1 or (number := np.asarray(index).item()) not in self.tasks:
            known = _listed(tuple(map(str, self.tasks)))
            raise UserError(f"The data has no task_index {index}. It has {known}.")
        return self.tasks[number]

    def observation(self, row: Any, space: Space) -> Nest:
        """Build one step's observation from a row that uses the data's column names.

        Columns that are not observed are dropped. An input that already has the observation's
        structure is returned unchanged.
        """
        row = dict(row) if hasattr(row, "keys") else row  # such as a pandas row
        if not isinstance(row, Mapping) or any(path.count("/") > 1 for path in self.parts):
            return row
        if any(isinstance(value, Mapping) for value in row.values()):  # a nested row of JSON lines
            row = {path[1:].replace("/", "."): value for path, value in leaves(row)}
        if self.tasks and "task_index" in row and "task" not in row:
            row = {**row, "task": self._task(row["task_index"])}
        known = {name for names in (*self.roles.values(), self.left_out) for name in names}
        parts = {key: value for key, value in row.items() if key in space.parts or key not in known}
        for path, names in self.parts.items():
            if all(name in row for name in names):
                values = [row[name] for name in names]
                parts[path[1:]] = np.hstack(list(map(np.ravel, values))) if names[1:] else values[0]
        return parts[""] if list(parts) == [""] else parts if space.parts else row
