"""Finding a data set at, or a little below, the path that a user gave."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from dt_cnt.errors import MissingDataError, UserError

MAX_DEPTH = 4
MAX_FOLDERS = 2000


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder's entries by name, without hidden files or macOS's archive metadata."""
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(shown, key=lambda entry: entry.name)


def locate(
    given: Path | None, roots: Sequence[Path], holds: Callable[[Path], bool], name: str, advice: str
) -> Path:
    """Search `given`, or else `roots`, breadth first for a folder that `holds` the data."""
    if given is not None and not given.exists():
        raise MissingDataError(f"{given} does not exist. {advice}")
    if given:
        roots = [given if given.is_dir() else given.parent]
    for root in filter(Path.is_dir, roots):
        level = [root]
        for _ in range(MAX_DEPTH + 1):
            matches = list(filter(holds, level))
            if len(matches) > 1:
                raise UserError(f"{name} may be {matches[0]} or {matches[1]}. Choose with --data.")
            if matches:
                return matches[0]
            level = [Path(e) for folder in level for e in visible(folder) if e.is_dir()]
            level = level[:MAX_FOLDERS]
    raise MissingDataError(f"{name} was not found{f' in {given}' if given else ''}. {advice}")
