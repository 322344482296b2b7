"""Reading LeRobot data sets, versions 2 and 3: their Parquet rows, cameras and tasks."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.formats.camera_files import Camera, Clip, ParquetPictures, video_frames
from dt_cnt.data.formats.columns import Columns, Layout, Recording, by_number
from dt_cnt.data.formats.tables import read_parquet, recording_of
from dt_cnt.data.source import DataLocation, ReadOptions
from dt_cnt.data.spaces import plain_spelling
from dt_cnt.errors import UserError
from dt_cnt.files import read_json

SYNONYMS = {"agent_pos": "state", "pixels": "image"}  # as LeRobot's own environments map them
# What version 3 lists for each episode and camera.
CLIP_FIELDS = "chunk_index", "file_index", "from_timestamp", "to_timestamp"


def _is_depth_map(feature: dict[str, Any]) -> bool:
    about = (feature.get("info") or {}) | (feature.get("video_info") or {})
    return bool(about.get("is_depth_map") or about.get("video.is_depth_map"))


class _Folder:
    """A data set's metadata, and its rows in the order of their episodes and frames."""

    def __init__(self, path: Path, request: ReadOptions) -> None:
        self.path, self.request, self.info = path, request, read_json(path / "meta/info.json")
        if not str(version := self.info["codebase_version"]).startswith(("v2.", "v3.")):
            raise UserError(f"{path} is of LeRobot {version}. Versions 2 and 3 are read.")
        self.is_v3, self.ignored = version.startswith("v3."), request.columns.get("ignore", ())
        try:
            self.kinds = {name: x["dtype"] for name, x in self.info["features"].items()}
            filmed = [name for name, kind in self.kinds.items() if kind in ("video", "image")]
            self.depth_maps = [x for x in filmed if _is_depth_map(self.info["features"][x])]
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"The info.json of {path} does not list its features.") from None
        self.cameras = [name for name in filmed if name not in self.depth_maps]
        self.files = sorted(path.glob("data/**/[!.]*.parquet"), key=by_number)
        if not self.files:
            raise UserError(f"{path} has no Parquet file under data/.")
        table = read_parquet(self.files, path, [x for x in self.kinds if x not in filmed])
        counter = next((x for x in ("frame_index", "index") if x in table.column_names), None)
        if "episode_index" not in table.column_names or counter is None:
            raise UserError(f"{path} needs an episode_index, and a frame_index or an index.")
        rows = recording_of(table, path)
        self.unsorted, self.row_numbers = rows.columns, np.asarray(rows.row_numbers)
        episode, frame = (self.unsorted[name].ravel() for name in ("episode_index", counter))
        self.order = order = np.lexsort((frame, episode))
        self.episodes, self.lengths = np.unique(episode, return_counts=True)
        if (np.diff(frame[order])[np.diff(episode[order]) == 0] != 1).any():
            raise UserError(f"In {path}, an episode's frames repeat or have gaps.")
        self.tasks = self._tasks() if "task_index" in self.unsorted else {}

    def column(self, name: str) -> Any:
        if name in self.cameras:
            return self._camera(name)
        if name == "task" and self.tasks:
            texts = np.array(list(self.tasks.values()), object)
            return texts[np.searchsorted(list(self.tasks), self.column("task_index").ravel())]
        values = self.unsorted[name][self.order]  # a feature of shape (1,) is a plain value
        return values[:, None] if values.ndim == 1 and values.dtype != object else values

    def _tasks(self) -> dict[int, str]:
        """Return the description of each task that occurs, by its rising `task_index`."""
        file = self.path / ("meta/tasks.parquet" if self.is_v3 else "meta/tasks.jsonl")
        try:
            used = [int(index) for index in np.unique(self.unsorted["task_index"])]
            if not file.exists():
                return {index: f"task {index}" for index in used}
            if self.is_v3:
                rows = read_parquet([file], file.parent).to_pylist()
            else:
                lines = file.read_text("utf-8-sig").split("\n")
                rows = [json.loads(line) for line in lines if line.strip()]
            # pandas saved the texts as its index, which at first had no name.
            texts = {x["task_index"]: x.get("task", x.get("__index_level_0__")) for x in rows}
            first: dict[str, str] = {}  # "Pick it up." and "pick it up" are one task
            stripped = {index: texts[index].strip() for index in used}
            return {i: first.setdefault(plain_spelling(text), text) for i, text in stripped.items()}
        except (LookupError, TypeError, ValueError, AttributeError):
            raise UserError(f"{file} should describe each task_index that the rows have.") from None

    def _by_episode(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.lengths.cumsum()[:-1])

    def _camera(self, name: str) -> Camera:
        what, size = f"The camera {name} of {self.path}", self.request.camera_size
        if self.kinds[name] == "image":
            pictures = ParquetPictures(self.files, name)
            rows = self._by_episode(self.row_numbers[self.order] - 1)
            return Camera(what, lambda i: pictures.frames(rows[i]), self.lengths.tolist(), size)
        self._require_videos(name)
        if not isinstance(fps := self.info.get("fps"), int | float) or not 0 < fps < math.inf:
            raise UserError(f"The info.json of {self.path} gives no frame rate, as `fps`.")
        clips = self._clips(name)
        for one, later in pairwise(sorted(clips, key=lambda clip: (clip.path, clip.start))):
            if one.path == later.path and later.start < one.stop - 0.5 / fps:
                raise UserError(
                    f"The metadata of {self.path} gives episodes {one.episode} and "
                    f"{later.episode} the same frames of {one.path}."
                )
        return Camera(what, lambda i: video_frames(clips[i], fps), self.lengths.tolist(), size)

    def _clips(self, name: str) -> list[Clip]:
        timestamps: list[Any] = [None] * len(self.lengths)
        if "timestamp" in self.unsorted and "timestamp" not in self.ignored:
            if (column := self.column("timestamp")).dtype.kind not in "iuf":
                raise UserError(
                    f"The timestamps of {self.path} are not in seconds. "
                    + self._how_to_leave_out(["timestamp"])
                )
            timestamps = self._by_episode(column[:, 0].astype(float))
        episodes = zip(self.episodes.tolist(), self.lengths.tolist(), timestamps, strict=True)
        try:
            place = partial(self._place, name, self._listed(name) if self.is_v3 else None)
            return [Clip(*place(int(episode)), rows, times) for episode, rows, times in episodes]
        except UserError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError):
            raise UserError(
                f"The metadata of {self.path} does not say where each episode's video of {name} "
                f"is. {self._how_to_leave_out([name])}"
            ) from None

    def _listed(self, name: str) -> dict[int, list[Any]]:
        """Return the CLIP_FIELDS of each episode in version 3, whose files hold many episodes."""
        keys = ["episode_index", *(f"videos/{name}/{field}" for field in CLIP_FIELDS)]
        files = list(self.path.glob("meta/episodes/**/[!.]*.parquet"))
        rows = read_parquet(files, self.path, keys).to_pylist()
        return {row[keys[0]]: [row[key] for key in keys[1:]] for row in rows}

    def _place(
        self, name: str, listed: dict[int, list[Any]] | None, episode: int
    ) -> tuple[Path, int, float, float]:
        fields, start, stop = {"video_key": name, "episode_index": episode}, 0.0, math.inf
        if listed is None:
            fields["episode_chunk"] = episode // self.info.get("chunks_size", 1000)
        else:
            fields["chunk_index"], fields["file_index"], start, stop = listed[episode]
        path = Path(self.info["video_path"].format(**fields))
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"The info.json of {self.path} names {path}, which is outside it.")
        if listed is None and not (self.path / path).exists():
            # GR00T's pattern puts the episode's number where the files have their chunk's.
            path = Path(re.sub(r"chunk-\d+", f"chunk-{fields['episode_chunk']:03d}", str(path)))
        return self.path / path, episode, float(start), float(stop)

    def _require_videos(self, name: str) -> None:
        """Refuse a camera that lacks a file. The remedy covers every other such camera too."""
        if not (absent := self._absent_videos(name)):
            return
        others = (x for x in self.cameras if self.kinds[x] == "video" and x not in self.ignored)
        incomplete = [*dict.fromkeys([name, *filter(self._absent_videos, others)])]
        raise UserError(
            f"{self.path} lists the camera {name}, but lacks {len(absent):,} of its video files, "
            f"such as {absent[0]}. {self._how_to_leave_out(incomplete)}"
        )

    def _absent_videos(self, name: str) -> list[Path]:
        paths = dict.fromkeys(clip.path for clip in self._clips(name))
        return [path.relative_to(self.path) for path in paths if not path.is_file()]

    def _how_to_leave_out(self, columns: list[str]) -> str:
        """Return the user's own --columns line, changed so that it ignores these columns."""
        names = {*columns, *(name.removeprefix("observation.") for name in columns)}
        given = self.request.columns
        roles = {role: [x for x in given[role] if x not in names] for role in given}
        roles["ignore"] = [*roles.get("ignore", ()), *columns]
        line = shlex.join(f"{role}={','.join(kept)}" for role, kept in roles.items() if kept)
        return f"To go on without it, pass: --columns {line}"


@contextmanager
def recording(location: DataLocation, request: ReadOptions) -> Iterator[Recording]:
    folder, notices = _Folder(location.path, request), []
    if folder.depth_maps:
        notices.append(f"Depth maps are not read: {', '.join(folder.depth_maps)}.")
    if (listed := folder.info.get("total_episodes", len(folder.lengths))) != len(folder.lengths):
        notices.append(f"The folder has {len(folder.lengths):,} of its {listed} episodes.")
    names = [*folder.cameras, *folder.unsorted, *(["task"] if folder.tasks else [])]
    declared = {"done": "next.success"} if "next.success" in names else {}
    declared["observation"] = r"observation\..*"
    if (tasks := len(set(folder.tasks.values()))) > 1:
        if request.spaces:
            notices.append(f"It has {tasks:,} tasks, but the environment decides what is observed.")
        else:
            declared["observation"] += "|task"
    yield Recording(
        folder.path,
        Columns(names, folder.column),
        Layout(declared, prefix="observation.", synonyms=SYNONYMS),
        lengths=folder.lengths,
        notices=notices,
        cameras=folder.cameras,
        tasks=folder.tasks,
    )
