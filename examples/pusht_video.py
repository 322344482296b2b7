"""Draw Diffusion Policy's Push-T demonstrations with gym-pusht, and save them as a LeRobot folder.

The folder is of version 3. It has the agent's position, the actions, and one 96x96 video of all the
episodes, which is encoded as LeRobot does by default.

python examples/pusht_video.py pusht_cchi_v7_replay.zarr data/pusht-video
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import gymnasium
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import dt_cnt

ENV, CAMERA, SIDE, FPS = "gym_pusht:gym_pusht/PushT-v0", "observation.image", 96, 10
FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
FIRST_FILE = FILE.format(chunk_index=0, file_index=0)


def read_demonstrations(source: str) -> list[dt_cnt.Episode]:
    with tempfile.TemporaryDirectory() as folder:
        command = "prepare-data", "import", source, "--columns", "observation=state"
        subprocess.run(
            [sys.executable, "-m", "dt_cnt", *command, f"--out={folder}/a.h5"], check=True
        )
        return list(dt_cnt.open_store(f"{folder}/a.h5"))


def write_video(states: np.ndarray, path: Path) -> None:
    env = gymnasium.make(ENV, obs_type="pixels")
    env.reset(seed=0)
    set_state, draw = env.get_wrapper_attr("_set_state"), env.get_wrapper_attr("get_obs")
    path.parent.mkdir(parents=True)
    with av.open(path, "w") as video:
        stream = video.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.width, stream.height, stream.pix_fmt = SIDE, SIDE, "yuv420p"
        for state in states.astype(float):
            set_state(state)
            set_state(state)  # the first call moved the block when it turned it
            video.mux(stream.encode(av.VideoFrame.from_ndarray(draw(), "rgb24")))
        video.mux(stream.encode())


def write_table(columns: dict[str, np.ndarray], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({name: list(values) for name, values in columns.items()}), path)


def convert(source: str, out: str) -> None:
    demos, folder = read_demonstrations(source), Path(out)
    states = np.concatenate([demo.observations for demo in demos])
    write_video(states, folder / f"videos/{CAMERA}/{FIRST_FILE}.mp4")

    lengths, numbers = np.array([len(demo) for demo in demos]), np.arange(len(demos))
    frames = np.concatenate([np.arange(length) for length in lengths])
    rows = {
        "observation.state": states[:, :2],
        "action": np.concatenate([demo.actions for demo in demos]),
        "timestamp": (frames / FPS).astype(np.float32),
        "frame_index": frames,
        "episode_index": numbers.repeat(lengths),
        "index": np.arange(len(frames)),
        "task_index": 0 * frames,
    }
    write_table(rows, folder / f"data/{FIRST_FILE}.parquet")

    ends = lengths.cumsum()
    episodes = {"episode_index": numbers, "length": lengths}
    episodes |= {"dataset_from_index": ends - lengths, "dataset_to_index": ends}
    for part in "data", f"videos/{CAMERA}":
        episodes |= {f"{part}/chunk_index": 0 * numbers, f"{part}/file_index": 0 * numbers}
    episodes[f"videos/{CAMERA}/from_timestamp"] = (ends - lengths) / FPS
    episodes[f"videos/{CAMERA}/to_timestamp"] = ends / FPS
    write_table(episodes, folder / f"meta/episodes/{FIRST_FILE}.parquet")
    tasks = {"task_index": np.array([0]), "task": np.array(["Push the T onto the target."])}
    write_table(tasks, folder / "meta/tasks.parquet")

    features = {k: {"dtype": v.dtype.name, "shape": v.shape[1:] or [1]} for k, v in rows.items()}
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "total_episodes": len(demos),
        "total_frames": len(frames),
        "total_tasks": 1,
        "data_path": f"data/{FILE}.parquet",
        "video_path": f"videos/{{video_key}}/{FILE}.mp4",
        "features": {CAMERA: {"dtype": "video", "shape": [SIDE, SIDE, 3]}} | features,
    }
    (folder / "meta/info.json").write_text(json.dumps(info, indent=2))


if __name__ == "__main__":
    convert(*sys.argv[1:])
