"""Lists of episodes: pickled ones, Stable-Baselines' .npz, and imitation's .npz and Arrow files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.formats import pickles
from dt_cnt.data.formats.arrays import LAYOUT
from dt_cnt.data.formats.columns import Columns, Concatenated, Recording, open_arrays
from dt_cnt.data.formats.roles import normalised
from dt_cnt.data.source import DataLocation, ReadOptions
from dt_cnt.data.spaces import leaves
from dt_cnt.errors import UserError
from dt_cnt.runtime import limits

SUFFIXES = ".pkl", ".pickle"
MARKER_PREFIXES = "termin", "done", "trunc", "timeout"  # how the names of end markers start


def _of_npz(path: Path) -> list[dict[str, Any]]:
    """Split an .npz into episodes. In imitation's files, each has T + 1 observations."""
    with open_arrays(path) as file:
        names = [name for name in ("actions", "acts", "rewards", "rews", "dones") if name in file]
        imitation, steps = "indices" in file, len(file[names[0]])
        starts = [0, *file["indices"]] if imitation else np.flatnonzero(file["episode_starts"])
        if len(file["obs"]) != steps + imitation * len(starts) or starts[0]:
            raise UserError(f"In {path}, 'obs' does not fit the actions and the episodes' starts.")
        return [
            dict.fromkeys(file, "")  # the other arrays are only listed as left out
            | {name: file[name][a:b] for name in names}
            | {"obs": file["obs"][a + imitation * i : b + imitation * (i + 1)]}
            | ({"terminal": file["terminal"][i]} if "terminal" in file else {})
            for i, (a, b) in enumerate(pairwise([*starts, steps]))
        ]


def _of_arrow(files: list[Path]) -> list[dict[str, Any]]:
    """Read imitation's Arrow files, whose rows are episodes. Their `infos` are never decoded."""
    from pyarrow import ipc

    tables = (ipc.open_stream(file.read_bytes()).read_all() for file in files)
    rows = (table.slice(i, 1).to_pylist()[0] for table in tables for i in range(len(table)))
    return [{k: "" if k == "infos" else np.array(x) for k, x in row.items()} for row in rows]


def _of_list(given: list[Any], path: Path) -> Recording:
    if not given or not all(isinstance(episode, Mapping) for episode in given):
        raise UserError(f"{path} should hold a list of episodes, each a dict of arrays.")
    episodes = [{name[1:]: x for name, x in leaves(episode) if x is not None} for episode in given]
    names = list(dict.fromkeys(name for episode in episodes for name in episode))
    counted = [x for x in names if normalised(x) in ("actions", "action", "acts")] or names
    lengths = [len(episode[counted[0]]) for episode in episodes]
    observed = [name for name in names if normalised(name.partition("/")[0]) == "obs"]
    for episode, steps in zip(episodes, lengths, strict=True):
        for name in (name for name in observed if len(episode[name]) == steps + 1):
            episode |= {name: episode[name][:-1], f"next_{name}": episode[name][1:]}

    def column(name: str) -> np.ndarray:
        parts = [np.asarray(episode.get(name)) for episode in episodes]
        if any(part.dtype.kind not in "biuf" for part in parts):
            raise UserError(f"In {path}, {name!r} holds objects or text, or an episode lacks it.")
        for i, part in enumerate(parts):
            if not part.ndim and name.startswith(MARKER_PREFIXES):  # one marker for the episode
                parts[i] = part * (np.arange(lengths[i]) == lengths[i] - 1)
        return Concatenated(parts, f"In {path}, {name}", lengths)[:]

    added = [f"next_{name}" for name in observed if all(f"next_{name}" in x for x in episodes)]
    return Recording(path, Columns(names + added, column), LAYOUT, lengths=lengths, flags_cut=True)


@contextmanager
def recording(location: DataLocation, request: ReadOptions) -> Iterator[Recording]:
    path, files = location.path, list(location.files.values())
    if 4 * sum(file.stat().st_size for file in files or [path]) > limits.memory():
        raise UserError(f"{path} is over the limit of a quarter of this machine's memory.")
    try:
        if path.suffix.lower() in SUFFIXES and not files:
            yield _of_list(pickles.load(path.read_bytes(), path, list), path)
        else:
            yield _of_list(_of_arrow(files) if files else _of_npz(path), path)
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, OSError):
        raise UserError(f"{path} is damaged, or holds no episodes of one kind.") from None
