"""Decoding a camera's frames from videos or from pictures in Parquet, one frame for each row."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dt_cnt.data.cameras import MAX_SIDE, Footage, shrink, shrunk_size
from dt_cnt.data.spaces import Space
from dt_cnt.errors import UserError

Frames = Iterator[np.ndarray]  # each is uint8 (H, W, 3)


class Camera:
    """A column of frames. `read(i)` yields those of episode i, at the file's own size."""

    dtype = Footage.dtype

    def __init__(
        self, what: str, read: Callable[[int], Frames], lengths: Sequence[int], longest_side: int
    ) -> None:
        self.what, self.read, self.starts = what, read, np.cumsum([0, *lengths]).tolist()
        height, width, _ = next(read(0)).shape  # what the metadata says of it is often wrong
        if max(height, width) > MAX_SIDE:
            raise UserError(f"{what} is {width}x{height}. The limit is {MAX_SIDE:,} pixels a side.")
        shape = *shrunk_size((height, width), longest_side), 3
        self.space = Space(kind="image", shape=shape, camera=(height, width, 3))
        self.shape = self.starts[-1], *shape

    def __getitem__(self, rows: slice) -> Footage:
        """Return the frames of `rows`, which are those of one whole episode."""
        episode = int(np.searchsorted(self.starts, rows.start))
        assert self.starts[episode : episode + 2] == [rows.start, rows.stop]
        shape = int(rows.stop - rows.start), *self.space.shape
        return Footage(shape, partial(self._shrunk, episode))

    def _shrunk(self, episode: int) -> Frames:
        for frame in self.read(episode):
            if frame.shape != self.space.camera:
                raise UserError(
                    f"{self.what} has frames of shape {self.space.camera} and of {frame.shape}. "
                    "Encode them all at one size."
                )
            yield shrink(frame[None], self.space.shape[:2])


class Clip(NamedTuple):
    """The part of a video that shows one episode."""

    path: Path
    episode: int
    start: float  # in seconds
    stop: float  # infinite if the episode has the whole file
    rows: int
    timestamps: np.ndarray | None  # the rows' own, in seconds


def video_frames(clip: Clip, fps: float) -> Frames:
    """Yield a frame for each row, or raise an error if the frames and the rows do not pair up.

    The first row gets the clip's first frame, even if its timestamp is not 0, as in GR00T's sets.
    """
    count, first, half_frame = 0, 0.0, 0.5 / fps
    for time, frame in _decoded(clip.path, clip.start - half_frame, clip.stop - half_frame):
        first = first if count else time
        if count < clip.rows:
            if clip.timestamps is not None:
                expected = clip.timestamps[count] - clip.timestamps[0]
                if not abs(time - first - expected) < half_frame:
                    raise UserError(
                        f"{clip.path} is out of step with episode {clip.episode}: its frame "
                        f"{count:,} comes after {time - first:.3f} s, but that row's timestamp "
                        f"after {expected:.3f} s. If only the timestamps are wrong, pair the "
                        "frames with the rows in order, with --columns ignore=timestamp."
                    )
            yield frame
        count += 1
    if count != clip.rows:
        span = f" from {clip.start:g} s to {clip.stop:g} s" if clip.stop < np.inf else ""
        raise UserError(
            f"{clip.path} has {count:,} frames{span}, but episode {clip.episode} has "
            f"{clip.rows:,} rows, so they cannot be paired. Repair the data set, or leave the "
            "camera out with --columns ignore=NAME."
        )


def _decoded(path: Path, start: float, stop: float) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each frame from `start` until `stop`, with its time."""
    import av

    to_rgb = partial(av.video.reformatter.VideoReformatter().reformat, format="rgb24")
    try:
        # With the format given, a file cannot pose as a playlist that names other files.
        with av.open(str(path.absolute()), format="mp4") as video:
            if not video.streams.video:
                raise UserError(f"{path} holds no video.")
            stream = video.streams.video[0]
            if start > 0 and stream.time_base:
                video.seek(int(start / stream.time_base), stream=stream)  # to a key frame before it
            for frame in video.decode(stream):
                if frame.time >= stop:
                    return
                if frame.is_corrupt:
                    raise UserError(f"{path} is damaged at {frame.time:g} s.")
                if frame.time >= start:
                    yield frame.time, to_rgb(frame).to_ndarray()
    except av.FFmpegError as error:
        cause = "Is it a Git LFS pointer?" if path.stat().st_size < 200 else f"{error.strerror}."
        raise UserError(f"Cannot read {path} as an MP4 video. {cause}") from None


class ParquetPictures:
    """Reads a column of PNG or JPEG files out of Parquet files, holding one row group at a time."""

    def __init__(self, files: Sequence[Path], name: str) -> None:
        from pyarrow import parquet

        self.name, self.groups, sizes = name, [], []
        for path in files:
            metadata = parquet.read_metadata(path)
            for group in range(metadata.num_row_groups):
                self.groups.append((path, group))
                sizes.append(metadata.row_group(group).num_rows)
        self.starts = np.cumsum([0, *sizes])
        self.held: tuple[int, Any] = -1, None  # the last row group that was read, and its column

    def frames(self, rows: np.ndarray) -> Frames:
        """Yield the pictures in these rows, which count through all the files."""
        import pyarrow as pa
        from PIL import Image
        from pyarrow import parquet

        for row, index in zip(rows, np.searchsorted(self.starts, rows, "right") - 1, strict=True):
            path, group = self.groups[index]
            try:
                if self.held[0] != index:
                    table = parquet.ParquetFile(path).read_row_group(group, [self.name])
                    self.held = index, table[self.name]
                data = self.held[1][row - self.starts[index]]["bytes"].as_py()
                picture = Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))
                if picture.mode.startswith(("I", "F")):
                    raise ValueError("it has over 8 bits a colour")
                yield np.asarray(picture.convert("RGB"))
            except (pa.ArrowException, OSError, LookupError, TypeError, ValueError) as error:
                raise UserError(
                    f"Cannot read a picture of {self.name} in {path}: {error}. To leave the camera "
                    f"out, pass --columns ignore={self.name}."
                ) from None
