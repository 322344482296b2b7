"""Small files of logs and of demonstrations, and ways to read them."""

import json
import shlex
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from pyarrow import parquet

import dt_cnt
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions, parse_columns
from tests.gym import SHORT

RNG = np.random.default_rng(0)


def imported(path, *columns):
    request = ReadOptions(columns=parse_columns(columns))
    return import_path(Path(path), request, out=Path(path).with_name("x.h5"), overwrite=True)


def question(path, *columns):
    """Return the message with which the reader stops, and the --columns that it offers."""
    with pytest.raises(dt_cnt.UserError, match="--columns") as asked:
        imported(path, *columns)
    return str(asked.value), shlex.split(str(asked.value).rpartition("--columns ")[2])


def trained(data, **settings):
    """Return the policy of a short run, ready to act."""
    chosen = SHORT | {"data": data, "out": "run", "eval_episodes": 0, "data.holdout": 0} | settings
    policy = dt_cnt.load_policy(dt_cnt.train_gym(chosen)["run"], folded=True)
    policy.reset(seed=0)
    return policy


def saved(text, name="log.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def log(name="log.csv", rows=20, **columns):
    """Write episodes of five steps. A column that is given as None is left out."""
    steps = np.arange(rows)
    usual = {"episode": steps // 5, "obs_x": steps / 7, "action": steps % 2, "reward": 1.0}
    table = {key: values for key, values in (usual | columns).items() if values is not None}
    pd.DataFrame(table).to_csv(name, index=False)
    return name


def zarr_store(ends, **arrays):
    root = zarr.open_group("a.zarr", mode="w", zarr_format=arrays.pop("version", 2))
    root.create_group("meta").create_array("episode_ends", data=np.array(ends))
    data = root.create_group("data")
    for name, column in arrays.items():
        data.create_array(name, data=column, chunks=(4, *column.shape[1:]))
    return "a.zarr"


def robomimic(demos, **attributes):
    with h5py.File("a.hdf5", "w") as file:
        for number, demo in enumerate(demos):
            file.create_group(f"data/demo_{number}").update(demo)
            file[f"data/demo_{number}"].attrs.update(attributes)
    return "a.hdf5"


def lerobot(**more):
    """Write two episodes of four steps, with no frame_index, as GR00T's sets have none."""
    steps = np.arange(8)
    columns = {
        "observation.state": [[x, -x] for x in steps / 8],
        "action": [[x] for x in steps / 9],
    }
    columns |= {"timestamp": steps % 4 / 30, "episode_index": steps // 4, "index": steps} | more
    for folder in "meta", "data/chunk-000":
        Path("set", folder).mkdir(parents=True)
    for episode in range(2):
        part = pa.table(columns).slice(4 * episode, 4)
        parquet.write_table(part, f"set/data/chunk-000/episode_{episode:06d}.parquet")
    features = {name: {"dtype": "float64"} for name in columns}
    Path("set/meta/info.json").write_text(
        json.dumps({"codebase_version": "v2.0", "features": features})
    )
    return "set"
