"""Files of arrays: D4RL's HDF5, d3rlpy's two layouts, and .npz with the same names."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dt_cnt.data.episode import Episode
from dt_cnt.data.formats.npy import GZIP_ERRORS
from dt_cnt.data.provenance import Environment, GymProvenance
from dt_cnt.data.source import Entries, Entry, Part, Source
from dt_cnt.data.spaces import Nest, Spaces, leaves, mapped, telling
from dt_cnt.data.store import dataset, nested, open_hdf5
from dt_cnt.engine import limits
from dt_cnt.errors import UserError

OVER = "terminals", "terminations", "dones"
CUT = "timeouts", "truncations", "episode_terminals"
Span = tuple[str, slice, bool]  # the suffix of its arrays' names, its rows, whether it terminated


class _Hdf5(Mapping[str, Any]):
    def __init__(self, file: h5py.File) -> None:
        self.file = file

    def __getitem__(self, name: str) -> Nest:
        return nested(self.file, name) if name[:3] == "obs" else dataset(self.file, name, "biuf")

    def __contains__(self, name: object) -> bool:
        return name in self.file

    def __iter__(self) -> Iterator[str]:
        return iter(self.file)

    def __len__(self) -> int:
        return len(self.file)


def _npz(path: Path) -> dict[str, Nest]:
    """A Dict's parts are named as in `observations/goal`."""
    found: dict[str, Nest] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > limits.memory() / 2:
            raise UserError(f"{path} unpacks to {size / 1e9:.0f} GB. Save it as HDF5.")
        with np.load(path, allow_pickle=False) as arrays:
            for name in arrays:
                *groups, last = name.split("/")
                if (groups or [last])[0] in ("observations", "actions", "rewards", *OVER, *CUT):
                    place = found
                    for group in groups:
                        place = place.setdefault(group, {})
                    place[last] = arrays[name]
    except UserError:
        raise
    except (zipfile.BadZipFile, ValueError, NotImplementedError, *GZIP_ERRORS) as error:
        raise UserError(f"{path} is damaged, or holds pickled objects: {error}.") from None
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Nest]]:
    if path.suffix.lower() == ".npz":
        yield _npz(path)
    else:
        with open_hdf5(path) as file:
            yield _Hdf5(file)


def _columns(file: Mapping[str, Nest], suffix: str, path: Path) -> list[Nest]:
    names = [f"{name}{suffix}" for name in ("observations", "actions", "rewards")]
    if f"{names[0]}_0" in file:
        raise UserError(f"{path} has a tuple of observations. Only Box, Discrete and Dict work.")
    if missing := [name for name in names if name not in file]:
        raise UserError(f"{path} has no {missing[0]!r}. It has {', '.join(list(file)[:8])}.")
    columns = [file[name] for name in names]
    lengths = {
        n: a.shape[:1] for key, c in zip(names, columns, strict=True) for n, a in leaves(c, key)
    }
    if len(set(lengths.values())) > 1 or not next(iter(lengths.values())):
        raise UserError(f"In {path}, these should be equally long: {lengths}.")
    return columns


def _flags(file: Mapping[str, Nest], names: tuple[str, ...], steps: int, path: Path) -> Any:
    found = None
    for name in (name for name in names if name in file):
        column = file[name]
        if column.shape not in ((steps,), (steps, 1)) or not np.isin(column[:], (0, 1)).all():
            raise UserError(f"In {path}, {name!r} should be 0 or 1 for each of {steps:,} steps.")
        found = (column[:].ravel() != 0) | (False if found is None else found)
    return found


def _flat_spans(
    file: Mapping[str, Nest], path: Path, limit: int | None
) -> tuple[list[Span], list[str]]:
    steps = len(_columns(file, "", path)[2])
    over, cut = (_flags(file, names, steps, path) for names in (OVER, CUT))
    if over is None and cut is None:
        raise UserError(f"{path} has no 'terminals' or 'timeouts', so its episodes have no ends.")
    over, notices = np.zeros(steps, bool) if over is None else over, []
    ends = ((over if cut is None else over | cut).nonzero()[0] + 1).tolist()
    if cut is None and limit:
        stretches = pairwise([0, *ends, steps + 1])
        if cuts := [end for a, b in stretches for end in range(a + limit, b, limit)]:
            notices.append(f"{path} has no 'timeouts', so episodes are cut at {limit:,} steps.")
        ends = sorted(ends + cuts)
    elif cut is None:
        notices.append(f"{path} has no 'timeouts'. With --env, episodes are cut at its step limit.")
    if left := steps - (ends[-1] if ends else 0):
        notices.append(f"The last {left:,} steps of {path} end no episode, and are left out.")
    return [("", slice(a, b), bool(over[b - 1])) for a, b in pairwise([0, *ends])], notices


def _episode(columns: list[Nest], span: Span) -> list[Episode]:
    observations, actions, rewards = (mapped(lambda a: a[span[1]], column) for column in columns)
    return [Episode(observations, actions, rewards, span[2])]


def _entries(path: Path, spans: list[Span]) -> Entries:
    with _opened(path) as file:
        suffix, columns = None, []
        for span in spans:
            if span[0] != suffix:
                suffix, columns = span[0], _columns(file, span[0], path)
            yield Entry(span[1].stop - span[1].start, partial(_episode, columns, span))


def _spaces(file: Mapping[str, Nest], spans: list[Span], path: Path) -> Spaces:
    columns = [_columns(file, suffix, path) for suffix in dict.fromkeys(s[0] for s in spans)]
    observations, actions = (mapped(telling, *(one[i] for one in columns)) for i in (0, 1))
    return Spaces.of_arrays(observations, actions, path)


def read(path: Path, spaces: Spaces | None, env: Environment | None) -> Source:
    """`spaces` and `env` are those of --env, if the user has named one."""
    with _opened(path) as file:
        if by_episode := "num_episodes" in file:
            suffixes = (f"_{i}" for i in range(int(np.asarray(file["num_episodes"]).item())))
            spans: list[Span] = [
                (s, slice(0, len(_columns(file, s, path)[2])), bool(file[f"terminated{s}"][()]))
                for s in suffixes
            ]
            notices: list[str] = []
        else:
            spans, notices = _flat_spans(file, path, env.max_steps if env else None)
        if not spans:
            raise UserError(" ".join([f"{path} holds no whole episode.", *notices]))
        spaces = spaces or _spaces(file, spans, path)
    provenance = GymProvenance(source="other", spaces=spaces, env=env)
    part = Part(path, partial(_entries, path, spans), True)
    return Source("d3rlpy" if by_episode else "arrays", provenance, [part], tuple(notices))
