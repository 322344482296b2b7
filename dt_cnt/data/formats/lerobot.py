"""LeRobot's data sets, versions 2 and 3. Their rows are in Parquet, and their cameras elsewhere."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.formats.named import Get, Recording, source_of
from dt_cnt.data.source import Found, Request, Source
from dt_cnt.engine import limits
from dt_cnt.errors import UserError
from dt_cnt.files import read_json

INFO = Path("meta/info.json")
PREFIX = "observation."
SYNONYMS = {"agent_pos": "state", "pixels": "image"}  # as LeRobot's own environments map them
CAMERAS = "video", "image"


def is_lerobot(folder: Path) -> bool:
    return (folder / INFO).is_file() and "codebase_version" in read_json(folder / INFO)


def _column(files: list[Path], name: str, shape: tuple[int, ...]) -> np.ndarray:
    import pyarrow as pa
    from pyarrow import parquet

    parts = []
    for file in files:
        try:
            values = parquet.ParquetFile(file).read([name])[name].combine_chunks()
            rows, values = len(values), getattr(values, "storage", values)
            while hasattr(values.type, "value_type"):
                values = values.flatten()
            parts.append(values.to_numpy(zero_copy_only=False).reshape(rows, *shape))
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            cause = "Is it a Git LFS pointer?" if file.stat().st_size < 200 else error
            raise UserError(f"Cannot read {name} of {file}. {cause}") from None
    return np.concatenate(parts)


def _features(folder: Path) -> tuple[dict[str, Any], dict[str, tuple[int, ...]], list[str]]:
    """Return info.json, the shape of each column of numbers, and the cameras."""
    info = read_json(folder / INFO)
    if not str(version := info["codebase_version"]).startswith(("v2.", "v3.")):
        raise UserError(f"{folder} is of LeRobot {version}. Versions 2 and 3 are read.")
    try:
        features = info["features"].items()
        numbers = {k: f for k, f in features if f["dtype"] not in (*CAMERAS, "string")}
        shapes = {name: tuple(map(int, feature["shape"])) for name, feature in numbers.items()}
        return info, shapes, [name for name, feature in features if feature["dtype"] in CAMERAS]
    except (KeyError, TypeError, AttributeError, ValueError):
        raise UserError(f"{folder / INFO} is damaged: it does not list its features.") from None


def read(found: Found, request: Request) -> Source:
    folder = found.path
    (info, shapes, cameras), files = _features(folder), sorted(folder.glob("data/**/[!.]*.parquet"))
    if not files:
        raise UserError(f"{folder} has no Parquet file under data/.")
    episode, frame = (_column(files, f"{name}_index", ()) for name in ("episode", "frame"))
    order, lengths = np.lexsort((frame, episode)), np.unique(episode, return_counts=True)[1]
    edges = np.append(0, lengths.cumsum())
    if (np.diff(frame[order])[np.diff(episode[order]) == 0] != 1).any():
        raise UserError(f"In {folder}, an episode's frames repeat or have gaps.")

    @contextmanager
    def opened() -> Iterator[Get]:
        @cache
        def whole(name: str) -> np.ndarray:
            if 8 * len(order) * math.prod(shapes[name]) > limits.memory():
                raise UserError(f"{name} of {folder} is too large for memory. See --columns.")
            return _column(files, name, shapes[name])

        yield lambda index, name: whole(name)[order[edges[index] : edges[index + 1]]]

    recording = Recording(
        "lerobot",
        folder,
        lengths.tolist(),
        shapes,
        opened,
        {name.removeprefix(PREFIX): name for name in shapes if name.startswith(PREFIX)},
        "action",
        "next.reward" if "next.reward" in shapes else None,
        next((name for name in ("next.success", "next.done") if name in shapes), None),
        synonyms=SYNONYMS,
        unread=cameras,
    )
    listed = info.get("total_episodes", len(lengths))
    short = [f"{folder} has {len(lengths):,} of its {listed} episodes."] * (listed != len(lengths))
    return source_of(recording, request).noting(short)
