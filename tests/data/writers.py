"""Plain writers of each outside format. They share no code with the readers."""

import gzip
import io
import json
import struct

import google_crc32c
import h5py
import numpy as np
from PIL import Image


def save_gz(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb", compresslevel=1) as file:
        np.save(file, array)


def dopamine_rows(episodes, padded=True):
    rows = []
    for e in episodes:
        rows += [(np.zeros((84, 84), np.uint8), 0, 0, 0)] * (3 * padded)
        flags = [0] * (len(e) - 1) + [int(e.terminated)]
        rows += zip(e.frames, e.actions, e.rewards, flags, strict=True)
    return rows


def ring(rows, capacity):
    """Add rows to a ring one by one, as Dopamine does. Unused rows hold garbage."""
    columns = {
        "observation": np.full((capacity, 84, 84), 77, np.uint8),
        "action": np.full(capacity, 99, np.int32),
        "reward": np.full(capacity, np.nan, np.float32),
        "terminal": np.full(capacity, 1, np.uint8),
    }
    for count, row in enumerate(rows):
        for column, value in zip(columns.values(), row, strict=True):
            column[count % capacity] = value
    return columns


def write_checkpoint(folder, rows, suffix=0, capacity=None):
    for name, column in ring(rows, capacity or len(rows) + 7).items():
        save_gz(folder / f"$store$_{name}_ckpt.{suffix}.gz", column)
    save_gz(folder / f"add_count_ckpt.{suffix}.gz", np.array(len(rows)))
    return folder


def write_dopamine(root, episodes, suffix=0, game="Breakout", run=1):
    return write_checkpoint(root / game / str(run) / "replay_logs", dopamine_rows(episodes), suffix)


def write_d4rl(root, episodes, suffix=0):
    rows = dopamine_rows(episodes)
    for name, column in ring(rows, len(rows)).items():
        save_gz(root / "Breakout/1" / str(suffix) / f"{name}.gz", column)
    return root


def _varint(number):
    number, out = int(number) % 2**64, b""
    while number > 127:
        out, number = out + bytes([number & 127 | 128]), number >> 7
    return out + bytes([number])


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def example(features):
    pairs = b""
    for key, values in features.items():
        if isinstance(values[0], bytes):
            feature = _field(1, b"".join(_field(1, value) for value in values))
        elif isinstance(values[0], float):
            feature = _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = _field(3, _field(1, b"".join(map(_varint, values))))
        pairs += _field(1, _field(1, key.encode()) + _field(2, feature))
    return _field(1, pairs)


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def png(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _early(rewards):
    return [*map(float, rewards[1:]), 0.0]


def rlu_features(e):
    return {
        "discounts": [1.0] * (len(e) - 1) + [float(not e.terminated)],
        "observations": [png(frame) for frame in e.frames],
        "clipped_rewards": _early(e.rewards),
        "actions": list(e.actions),
        "unclipped_rewards": _early(e.rewards),
    }


def shard_bytes(episodes):
    return gzip.compress(b"".join(record(example(rlu_features(e))) for e in episodes), 1)


def write_rlu(root, episodes, shard=0):
    path = root / "Breakout" / f"run_1-{shard:05d}-of-00050"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(shard_bytes(episodes))
    return path


def write_tfds(root, episodes):
    folder = root / "rlu_atari/Breakout_run_1/1.3.0"
    folder.mkdir(parents=True)
    (folder / "dataset_info.json").write_text(json.dumps({"configName": "Breakout_run_1"}))
    with (folder / "rlu_atari-train.tfrecord-00000-of-00001").open("wb") as file:
        for number, e in enumerate(episodes):
            features = {
                "checkpoint_id": [number],
                "steps/observation": [png(frame) for frame in e.frames],
                "steps/action": list(e.actions),
                "steps/reward": _early(e.rewards),
                "steps/is_terminal": [0] * (len(e) - 1) + [int(e.terminated)],
            }
            file.write(record(example(features)))
    return folder


def write_minari(root, episodes, jpeg=False, data_format="hdf5", env_spec=None):
    """The real package writes this one."""
    from gymnasium import spaces
    from minari.data_collector.episode_buffer import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    folder = root.absolute() / "atari/breakout/test-v0/data"
    folder.mkdir(parents=True)
    screen = spaces.Box(0, 255, episodes[0].frames.shape[1:], np.uint8)
    storage = MinariStorage.new(
        folder, screen, spaces.Discrete(4), env_spec, data_format, jpeg_encoding=jpeg
    )
    for e in episodes:
        last = np.arange(len(e)) == len(e) - 1
        buffer = EpisodeBuffer(
            observations=np.concatenate([e.frames, e.frames[:1]]),
            actions=e.actions,
            rewards=list(e.rewards),
            terminations=list(last & e.terminated),
            truncations=list(last & (not e.terminated)),
        )
        storage.update_episodes([buffer])
    storage.update_metadata({"dataset_id": "atari/breakout/test-v0"})
    return folder


def stacks(frames):
    padded = np.concatenate([np.zeros((3, 84, 84), np.uint8), frames])
    return np.stack([padded[t : t + 4] for t in range(len(frames))])


def write_d3rlpy(root, episodes, stacked=False, padding=()):
    path = root / "breakout-dump.h5"
    with h5py.File(path, "w") as file:
        file["version"], file["num_episodes"] = "2.1", len(episodes)
        for i, e in enumerate(episodes):
            columns = {
                "observations": stacks(e.frames) if stacked else e.frames[:, None],
                "actions": e.actions[:, None],
                "rewards": e.rewards[:, None],
            }
            for name, column in columns.items():
                zeros = np.zeros((3 * (i in padding), *column.shape[1:]), column.dtype)
                file[f"{name}_{i}"] = np.concatenate([zeros, column])
            file[f"terminated_{i}"] = e.terminated
    return path


def write_d3rlpy_v1(root, episodes):
    path = root / "Breakout.h5"
    lasts = [np.arange(len(e)) == len(e) - 1 for e in episodes]
    with h5py.File(path, "w") as file:
        file["observations"] = np.concatenate([e.frames for e in episodes])[:, None]
        file["actions"] = np.concatenate([e.actions for e in episodes])
        file["rewards"] = np.concatenate([e.rewards for e in episodes])
        ended = [last & e.terminated for last, e in zip(lasts, episodes, strict=True)]
        file["terminals"] = np.concatenate(ended).astype(np.float32)
        file["episode_terminals"] = np.concatenate(lasts).astype(np.float32)
    return path
