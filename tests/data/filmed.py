"""LeRobot folders whose every frame shows the number of its own row."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

CAMERA, FPS, BITS = "observation.images.top", 30, 8
LENGTHS = [7, 1, 12, 5, 9]
TASKS = ["stack the cups", "open the drawer", "never shown"]  # in no alphabetical order
# Key frames are far apart and out of step with the episodes, and H.264 reorders its frames.
CODECS = {"libx264": {"g": "9", "bf": "2", "sc_threshold": "0"}, "libsvtav1": {"g": "9"}}


def picture(number, height=64):
    """Return a frame with the number's bits as white bars above, and red below."""
    frame = np.zeros((height, 16 * BITS, 3), np.uint8)
    frame[: height // 2] = 255 * (number >> np.arange(BITS) & 1).repeat(16)[:, None]
    frame[height // 2 :, :, 0] = 200
    return frame


def numbers_in(frames):
    bar = frames.shape[2] // BITS
    return ((frames[:, 2, bar // 2 :: bar, 1] > 128) @ (1 << np.arange(BITS))).tolist()


def write_video(path, numbers, codec="libx264", height=64, times=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, FPS, CODECS[codec])
        stream.height, stream.width, stream.thread_count = height, 16 * BITS, 1
        for place, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(picture(number, height), "rgb24")
            frame.pts = place if times is None else times[place]
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


def _png(number):
    Image.fromarray(picture(number)).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def _write(path, table):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path, row_group_size=5)


def filmed(version=2, codec="libx264", lengths=LENGTHS, tasks=(0,), folder="set", **columns):
    """Write a set. A `codec` of None puts PNG files in the rows. The rows are saved backwards."""
    root, ends = Path(folder), np.cumsum(lengths)
    episode, index = np.arange(len(lengths)).repeat(lengths), np.arange(ends[-1])
    frame = index - (ends - lengths)[episode]
    rows = {"observation.state": [[x, 1.0] for x in index], "action": [[x / 9, 0.0] for x in index]}
    rows |= {"timestamp": (frame / FPS).astype("f4"), "frame_index": frame, "index": index}
    rows |= {"episode_index": episode, "task_index": np.resize(tasks, len(lengths))[episode]}
    rows |= columns
    features = {name: {"dtype": "float32"} for name in rows}
    features[CAMERA] = {"dtype": "video" if codec else "image", "shape": [3, 64, 16 * BITS]}
    table = pa.table(rows | ({} if codec else {CAMERA: list(map(_png, index))}))
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "chunks_size": 3, "features": features}
    (root / "meta").mkdir(parents=True)
    if version == 2:
        name = "chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}"
        for n in range(len(lengths)):
            data = root / f"data/chunk-{n // 3:03d}/episode_{n:06d}.parquet"
            _write(data, table.take(index[episode == n][::-1]))
            if codec:
                write_video(video_of(n, folder), index[episode == n], codec)
        lines = (json.dumps({"task_index": i, "task": x}) + "\n" for i, x in enumerate(TASKS))
        (root / "meta/tasks.jsonl").write_text("".join(lines))
    else:
        name = "{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}"
        files = np.arange(len(lengths)) // 3
        for n in np.unique(files):
            shown = index[files[episode] == n]
            _write(root / f"data/chunk-000/file-{n:03d}.parquet", table.take(shown[::-1]))
            if codec:
                write_video(root / f"videos/{CAMERA}/chunk-000/file-{n:03d}.mp4", shown, codec)
        stops = (ends - (ends - lengths)[3 * files]) / FPS
        clips = {"chunk_index": 0 * files, "file_index": files, "to_timestamp": stops}
        clips["from_timestamp"] = stops - np.divide(lengths, FPS)
        listed = {f"videos/{CAMERA}/{key}": values for key, values in clips.items()}
        listed["episode_index"] = np.arange(len(lengths))
        _write(root / "meta/episodes/chunk-000/file-000.parquet", pa.table(listed))
        pd.DataFrame({"task_index": range(3)}, index=TASKS).to_parquet(root / "meta/tasks.parquet")
    info["video_path"] = f"videos/{name}.mp4"
    (root / "meta/info.json").write_text(json.dumps(info))
    return folder


def video_of(episode, folder="set"):
    return Path(folder, f"videos/chunk-{episode // 3:03d}/{CAMERA}/episode_{episode:06d}.mp4")


def change_info(change, folder="set"):
    info = json.loads((path := Path(folder, "meta/info.json")).read_text())
    change(info)
    path.write_text(json.dumps(info))
