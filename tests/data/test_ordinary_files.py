"""Files as common tools write them, gaps included."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import polars
import pyarrow as pa
import pytest
from numpy.testing import assert_equal
from pyarrow import parquet

import dt_cnt
from examples.play_onnx import TYPES
from tests.data.logs import RNG, imported, lerobot, log, robomimic, saved, trained, zarr_store
from tests.gym import contents, trained_on

X = RNG.normal(size=20)


@pytest.mark.parametrize(
    "times",
    [
        ["2024-01-01T00:00:01.250Z", "2024-01-01T00:00:01.125Z", "2024-01-01T00:00:02.000Z"],
        [
            "2024-10-27 02:10:00+01:00",
            "2024-10-27 02:50:00.500000+02:00",
            "2024-10-27 03:00:00+01:00",
        ],
        ["2024-01-01 00:00:00.000000002", "2024-01-01 00:00:00.000000001", "2024-01-01 00:00:01"],
    ],
)
@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_times_with_zones_and_fractions_order_the_rows(times, form):
    table = pd.DataFrame({"timestamp": times, "obs": 0, "action": 0, "reward": [2, 1, 3]})
    table.to_csv("a.csv"), table.to_json("a.jsonl", orient="records", lines=True)
    assert imported(f"a.{form}").rewards.tolist() == [1, 2, 3]


@pytest.mark.parametrize("gap", ["", "NaN", "NA", "n/a", "#N/A", "null", " "])
def test_a_missing_number_is_counted_and_stays_missing(gap):
    store = imported(saved(f"obs_x,obs_region,action,reward\n1.5,NA,0,1\n{gap},EU,1,1\n3,,0,1\n"))
    assert_equal(store[0].observations, {"obs_region": [2, 1, 0], "obs_x": [[1.5], [np.nan], [3]]})
    assert store.spaces.observation.parts["obs_region"].names == ("", "EU", "NA")
    assert "obs_x has 1 missing values" in store.provenance.notes[0]


def test_the_nan_that_python_writes_into_json_lines_is_a_missing_number():
    rows = ({"obs_x": x, "obs_note": 'a " NaN', "action": 0} for x in (1.5, np.nan))
    store = imported(saved("\n".join(map(json.dumps, rows)), "a.jsonl"))
    assert_equal(store[0].observations["obs_x"], [[1.5], [np.nan]])
    assert store.spaces.observation.parts["obs_note"].names == ('a " NaN',)


@pytest.mark.parametrize("origin", [0, 1e9])
def test_a_policy_and_its_export_tell_a_missing_value_from_the_mean(origin, cli):
    lacking = RNG.random(400) < 0.5
    seen = np.where(lacking, np.nan, origin + RNG.choice([-1, 0, 1], 400))
    chosen = {"policy": "bc", "steps": 60, "batch_size": 32, "optim.lr": 0.01, "model.context": 1}
    policy = trained(log(rows=400, obs_x=seen, obs_y=1.0, action=1 * lacking), **chosen)
    assert cli("export-policy", "run")[0] == 0
    session = onnxruntime.InferenceSession("run/model.onnx")
    inputs = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    for value, right in (None, 1), (np.nan, 1), (origin, 0):
        policy.reset()
        policy.act({"obs_x": value, "obs_y": 1})
        assert policy.probabilities[right] > 0.9
        inputs["observation/obs_x"][...] = np.nan if value is None else value
        assert session.run(None, inputs)[0] == pytest.approx(policy.probabilities, abs=1e-4)
    with pytest.raises(dt_cnt.UserError, match="'obs_y' are missing"):
        policy.act({"obs_x": 1, "obs_y": None})


@pytest.mark.parametrize(
    "settings",
    [{"policy": name} for name in ("dt", "critic", "iql", "td3bc")] + [{"preset": "demos"}],
)
def test_every_algorithm_trains_on_gaps_in_numbers_and_words(settings):
    gaps = np.arange(20) % 3 == 0
    path = log(obs_x=np.where(gaps, np.nan, X), obs_mode=np.where(gaps, "", "eco"), action=X)
    assert np.isfinite(trained(path, **settings).act({"obs_x": None, "obs_mode": None})).all()


def test_logs_with_gaps_train_a_policy_that_plays_in_the_task():
    seen = {"obs_0": np.where(X > 0, np.nan, X), "obs_1": X, "obs_2": X, "obs_x": None}
    policy = trained(log(action=X / 9, **seen), env="Pendulum-v1", eval_episodes=1)
    assert np.isfinite(json.loads(Path("run/result.json").read_text())["targets"][0]["mean"])
    assert np.isfinite(policy.act({"obs_0": None, "obs_1": 0, "obs_2": 1})).all()


def test_act_takes_a_row_as_the_json_lines_held_it():
    rows = [{"obs": {"pose": [1, 2.5]}, "action": 0}, {"obs": {"pose": None}, "action": 1}]
    policy = trained(saved("\n".join(map(json.dumps, rows)), "a.jsonl"))
    assert {policy.act(row) for row in rows} <= {0, 1}


def test_a_frame_with_a_column_of_mixed_types_is_refused_by_its_name():
    with pytest.raises(dt_cnt.UserError, match="column note"):
        dt_cnt.write_store("x.h5", pd.DataFrame({"obs": 0, "action": 0, "note": [1, "a"]}))


def test_arrays_may_have_gaps_too():
    seen = np.where(X > 1, np.nan, X).reshape(10, 2)
    assert_equal(imported(zarr_store([10], state=seen, action=X[:10]))[0].observations, seen)
    assert_equal(dt_cnt.write_store("y.h5", [(seen, X[:10])])[0].observations, seen)


@pytest.mark.parametrize("role", ["action", "reward", "episode"])
def test_only_an_observation_may_be_missing(role):
    with pytest.raises(dt_cnt.UserError, match=f"row 3 of {role} is missing"):
        imported(log(**{role: np.where(np.arange(20) == 2, np.nan, 1)}))


def test_lerobot_needs_no_frame_index():
    store = imported(lerobot())
    assert (store.lengths.tolist(), store.actions.ravel().tolist()) == ([4, 4], [*np.arange(8) / 9])


def test_demonstrations_of_single_and_double_precision():
    demos = [{"obs/x": X.astype(kind), "actions": X.astype(kind)} for kind in ("f4", "f8")]
    assert_equal(imported(robomimic(demos)).actions.ravel(), [*X.astype("f4"), *X])


@pytest.mark.parametrize("version", [2, 3])
def test_a_chunk_of_zeros_that_zarr_left_out(version):
    actions = np.where(np.arange(20) < 5, 0, X)
    store = imported(zarr_store([10, 20], state=X, action=actions, version=version))
    assert_equal(store.actions.ravel(), actions)
    assert "action has chunks that are not stored" in store.provenance.notes[0]


def test_a_tensor_column_keeps_its_shape():
    seen = RNG.normal(size=(4, 2, 3))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(seen)
    parquet.write_table(pa.table({"obs": tensors, "action": [0, 1, 0, 1]}), "a.parquet")
    assert_equal(imported("a.parquet")[0].observations, seen)


@pytest.mark.parametrize("writer", ["parts", "arrow", "polars"])
def test_a_folder_of_parts_is_one_table(writer):
    table = pd.read_csv(log(rows=60, reward=np.arange(60)))
    if writer == "parts":  # part 10 comes after part 9
        Path("parts").mkdir()
        for part in range(15):
            table[4 * part : 4 * part + 4].to_parquet(f"parts/part-{part}.parquet")
    elif writer == "arrow":
        table.to_parquet("parts", partition_cols=["episode"])
    else:
        polars.from_pandas(table).write_parquet("parts", partition_by="episode")
    assert_equal(contents(imported("parts")), contents(imported("log.csv")))


def test_the_arrow_folder_of_imitation():
    rows = [
        {"obs": X[: 2 * n + 2].reshape(-1, 2).tolist(), "acts": [1] * n, "infos": ["{}"] * n}
        | {"terminal": n == 3, "rews": [0.5] * n}
        for n in (3, 5)
    ]
    Path("rollouts").mkdir()
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream("rollouts/data-00000-of-00001.arrow", table.schema) as stream:
        stream.write_table(table)
    store = imported("rollouts")
    assert (store.returns.tolist(), store.terminated.tolist()) == ([1.5, 2.5], [True, False])
    assert_equal([store[0].observations.ravel(), store[0].final], [X[:6], X[6:8]])


def test_each_row_may_be_an_episode():
    path = saved(",timestamp,item,click,feature_0\n0,5,1,0,0.5\n1,6,2,1,0.5\n2,6,0,0,0.7\n")
    with pytest.raises(dt_cnt.UserError, match="episode=-"):
        imported(path, "action=item", "reward=click")
    store = imported(path, "action=item", "reward=click", "episode=-")
    assert (store.returns.tolist(), store.terminated.all()) == ([0, 1, 0], True)
    with pytest.raises(dt_cnt.UserError, match="row 2 of action is missing"):
        imported(saved("obs,action,reward\n1,0,1\n2,,1\n"), "episode=-")


def test_a_part_that_cannot_be_used_is_left_out_by_columns():
    rows = ({"obs": {"x": i, "note": f"text {i}x", "tags": ["a"]}, "action": 0} for i in range(30))
    path = saved("\n".join(map(json.dumps, rows)), "a.jsonl")
    for ignored in "obs.tags", "obs.note":
        with pytest.raises(dt_cnt.UserError, match="ignore="):
            imported(path, f"ignore={ignored}")
    assert set(imported(path, "ignore=obs.note,obs.tags").spaces.observation.parts) == {"obs.x"}
    trained(path, columns=["observation=obs.x"])
    assert trained_on().provenance.columns.left_out == ("obs.note", "obs.tags")


@pytest.mark.parametrize(
    ("name", "cells", "cause"),
    [
        ("obs", ["[1,2]", "[1-2,3]"], "is not a plain number"),
        ("obs", ["[1,5 2,5]", "[3,5 4,5]"], "is not a plain number"),
        ("obs", ["[1. 2.]", "[ 3.  4.]"], None),
        ("obs", ["[1, 2]", "(3,4)"], None),
        ("obs", [[1, 2], [3]], "row 2 of obs has another length"),
        ("obs", [None, None], "obs has no value"),
        ("t", [[0, 1], [1, 2]], "row 1 of t has several values"),
        ("episode", [[0, 1], [1, 2]], "row 1 of episode has several values"),
        ("done", [[0, 0], [1, 0]], "row 1 of done is neither"),
        ("reward", [[0, 0], [1, 0]], "row 1 of reward has several values"),
        ("reward", ["2024-01-01", "2024-01-02"], "row 1 of reward"),
        ("action", [["a"], ["b"]], "row 1 of action"),
        ("mask", ["[true, false]", "[true, true]"], "row 1 of mask"),
        ("t", [[0], [1]], None),
        ("episode", [[0], [0]], None),
    ],
)
def test_an_odd_cell_is_read_or_refused_in_one_line(name, cells, cause, refused):
    rows = ({"obs": [1, 2], "action": i, "reward": 1} | {name: x} for i, x in enumerate(cells))
    path = saved("\n".join(map(json.dumps, rows)), "a.jsonl")
    if cause:
        assert cause in refused("prepare-data", "info", path)
    else:
        assert imported(path).returns.tolist() == [2]
