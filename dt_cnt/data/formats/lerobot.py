"""Reading LeRobot data sets, versions 2 and 3. The Parquet rows are read, but not the cameras."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dt_cnt.data.formats.columns import Columns, Layout, Recording
from dt_cnt.data.formats.tables import read_parquet, recording_of
from dt_cnt.data.source import DataLocation, ReadOptions
from dt_cnt.errors import UserError
from dt_cnt.files import read_json

SYNONYMS = {"agent_pos": "state", "pixels": "image"}  # as LeRobot's own environments map them


@contextmanager
def recording(location: DataLocation, request: ReadOptions) -> Iterator[Recording]:
    folder, info = location.path, read_json(location.path / "meta/info.json")
    if not str(version := info["codebase_version"]).startswith(("v2.", "v3.")):
        raise UserError(f"{folder} is of LeRobot {version}. Versions 2 and 3 are read.")
    try:
        cameras = [k for k, x in info["features"].items() if x["dtype"] in ("video", "image")]
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"The info.json of {folder} does not list its features.") from None
    if not (files := list(folder.glob("data/**/[!.]*.parquet"))):
        raise UserError(f"{folder} has no Parquet file under data/.")
    table = read_parquet(files, folder, [name for name in info["features"] if name not in cameras])
    counter = next((x for x in ("frame_index", "index") if x in table.column_names), None)
    if "episode_index" not in table.column_names or counter is None:
        raise UserError(f"{folder} needs an episode_index, and a frame_index or an index.")
    unsorted = recording_of(table, folder).columns
    episode, frame = (unsorted[name].ravel() for name in ("episode_index", counter))
    order, lengths = np.lexsort((frame, episode)), np.unique(episode, return_counts=True)[1]
    if (np.diff(frame[order])[np.diff(episode[order]) == 0] != 1).any():
        raise UserError(f"In {folder}, an episode's frames repeat or have gaps.")
    notices = [f"Cameras are not read: {', '.join(cameras)}."] if cameras else []
    if (listed := info.get("total_episodes", len(lengths))) != len(lengths):
        notices.append(f"The folder has {len(lengths):,} of its {listed} episodes.")
    names = list(unsorted)
    tasks = len(np.unique(unsorted["task_index"])) if "task_index" in names else 1
    if tasks > 1 and "task_index" not in request.columns.get("observation", ()):
        notices.append(
            f"It has {tasks:,} tasks, and the policy is not told which is at hand. To tell it, "
            "pass --columns 'observation=observation.*,task_index' choices=task_index."
        )

    def column(name: str) -> np.ndarray:
        values = unsorted[name][order]  # a feature of shape (1,) is stored as a plain value
        return values[:, None] if values.ndim == 1 and values.dtype != object else values

    declared = {"done": "next.success"} if "next.success" in names else {}
    declared["observation"] = r"observation\..*"
    layout = Layout(declared, prefix="observation.", synonyms=SYNONYMS)
    yield Recording(folder, Columns(names, column), layout, lengths=lengths, notices=notices)
