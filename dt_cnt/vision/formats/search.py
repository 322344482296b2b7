"""Finding a data set at, or a little below, the path that a user gave."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from dt_cnt.errors import MissingDataError, UserError

MAX_DEPTH = 4
MAX_FOLDERS = 2000


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder in order, without what file managers and archivers leave in it."""
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(kept, key=lambda entry: entry.name)


def locate(
    given: Path | None, usual: Sequence[Path], holds: Callable[[Path], bool], name: str, advice: str
) -> Path:
    """Return the shallowest folder that `holds` the data. A file stands for its folder."""
    if given is not None and not given.exists():
        raise MissingDataError(f"{given} does not exist. {advice}")
    tops = (
        [given if given.is_dir() else given.parent] if given else list(filter(Path.is_dir, usual))
    )
    for top in tops:
        level = [top]
        for _ in range(MAX_DEPTH + 1):
            found = list(filter(holds, level[:MAX_FOLDERS]))
            if len(found) > 1:
                raise UserError(f"{name} may be {found[0]} or {found[1]}. Choose with --data.")
            if found:
                return found[0]
            level = [
                Path(e) for folder in level[:MAX_FOLDERS] for e in visible(folder) if e.is_dir()
            ]
    raise MissingDataError(f"{name} was not found{f' in {given}' if given else ''}. {advice}")
