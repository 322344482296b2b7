"""Which of the data's own columns were used, and for what. A store and a run both keep this."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dt_cnt.data.spaces import Nest, Space, leaves
from dt_cnt.settings.common import Section

SHOWN = 30  # names of one role in a message


def _some(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - SHOWN:,} more" if len(names) > SHOWN else ""
    return ", ".join(names[:SHOWN]) + more


class ColumnUse(Section):
    roles: dict[str, tuple[str, ...]]
    # The columns that are joined to make each part of the observation, by its path, such as "/arm".
    # The path is "" for an observation that is no Dict.
    parts: dict[str, tuple[str, ...]]
    left_out: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        used = "; ".join(f"{role}: {_some(names)}" for role, names in self.roles.items())
        rest = [f"Columns left out: {_some(self.left_out)}."] if self.left_out else []
        return [f"Columns used: {used}.", *rest]

    def observation(self, row: Any, space: Space) -> Nest:
        """Return one step's observation from a row that has the data's own names.

        The row may hold the data's other columns too, which are dropped. What already has the
        observation's form is returned as it is.
        """
        row = dict(row) if hasattr(row, "keys") else row  # as of a pandas row
        if not isinstance(row, Mapping) or any(path.count("/") > 1 for path in self.parts):
            return row
        if any(isinstance(value, Mapping) for value in row.values()):  # as JSON lines nest them
            row = {path[1:].replace("/", "."): value for path, value in leaves(row)}
        known = {name for names in (*self.roles.values(), self.left_out) for name in names}
        found = {key: value for key, value in row.items() if key in space.parts or key not in known}
        for path, names in self.parts.items():
            if all(name in row for name in names):
                values = [row[name] for name in names]
                found[path[1:]] = np.hstack(list(map(np.ravel, values))) if names[1:] else values[0]
        return found[""] if list(found) == [""] else found if space.parts else row
