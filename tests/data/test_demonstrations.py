"""Demonstrations, laid out as their makers' writers do it."""

import json
import shutil
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pytest
import zarr
from gymnasium import spaces
from numpy.testing import assert_equal
from pyarrow import parquet

import dt_cnt
from tests.gym import TRAIN, flat, play, save, trained_on

RNG = np.random.default_rng(0)
LENGTHS = [3, 5, 2, 4, 1, 2, 3, 2, 2, 3, 6]  # over ten, so that names sort wrongly as text
ENDS = np.cumsum(LENGTHS)
STATE, GOAL, ACTION = (RNG.uniform(-1, 1, (ENDS[-1], n)).astype("f4") for n in (2, 3, 1))
PICTURES = RNG.integers(256, size=(ENDS[-1], 16, 16, 3), dtype=np.uint8)
EPISODE = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
FRAME = np.concatenate([np.arange(n) for n in LENGTHS])


class Arm(gymnasium.Env):
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, parts=False):
        both = {"agent_pos": spaces.Box(-1, 1, (2,)), "goal": spaces.Box(-1, 1, (3,))}
        self.observation_space = spaces.Dict(both) if parts else both["goal"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}


gymnasium.register("Arm-v0", Arm)


def write_zarr(path="demos.zarr", version=2, **more):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_group("meta").create_array("episode_ends", data=ENDS)
    data = root.create_group("data")
    for name, column in ({"state": STATE, "keypoint": GOAL, "action": ACTION} | more).items():
        data.create_array(name, data=column, chunks=(7, *column.shape[1:]))
    return path


def write_lerobot(version):
    columns = {"observation.state": STATE, "observation.goal": GOAL, "action": ACTION}
    columns |= {"episode_index": EPISODE[:, None], "frame_index": FRAME[:, None]}
    columns |= {"next.reward": ACTION, "next.done": ACTION > 0}
    features = {k: {"dtype": v.dtype.name, "shape": v.shape[1:]} for k, v in columns.items()}
    table = pa.table(
        {  # a shape of (1,) is stored as a plain value
            k: pa.FixedSizeListArray.from_arrays(v.ravel(), n) if (n := v.shape[1]) > 1 else v[:, 0]
            for k, v in columns.items()
        }
    )
    for folder in ("demos/meta", "demos/data/chunk-000"):
        Path(folder).mkdir(parents=True)
    info = {"codebase_version": version, "total_episodes": len(LENGTHS), "features": features}
    Path("demos/meta/info.json").write_text(json.dumps(info))
    files, name = (EPISODE, "episode_{:06d}") if version < "v3" else (EPISODE // 4, "file-{:03d}")
    for n in np.unique(files):
        path = f"demos/data/chunk-000/{name.format(n)}.parquet"
        parquet.write_table(table.filter(files == n), path)
    return "demos"


def write_robomimic():
    with h5py.File("demos.hdf5", "w") as file:
        for n in range(len(LENGTHS)):
            rows, demo = np.equal(EPISODE, n), file.create_group(f"data/demo_{n}")
            demo.update(actions=ACTION[rows], rewards=ACTION[rows, 0], states=GOAL[rows])
            demo["dones"] = (FRAME[rows] >= 2).astype(int)
            for name, column in {"state": STATE, "goal": GOAL}.items():
                demo[f"obs/{name}"], demo[f"next_obs/{name}"] = column[rows], -column[rows]
        file["mask/train"] = np.array([b"demo_0"])
    return "demos.hdf5"


WRITERS = {
    "zarr 2": write_zarr,
    "zarr 3": lambda: write_zarr(version=3),
    "zipped": lambda: shutil.make_archive("demos.zarr", "zip", write_zarr("inner")),
    "zipped folder": lambda: shutil.make_archive("demos", "zip", ".", write_zarr("a.zarr")),
    "a folder above": lambda: Path(write_zarr("above/pusht/a.zarr")).parts[0],
    "lerobot 2": lambda: write_lerobot("v2.1"),
    "lerobot 3": lambda: write_lerobot("v3.0"),
    "robomimic": write_robomimic,
}


@pytest.fixture
def imported(cli):
    def run(path, *flags):
        code, out, error = cli("prepare-data", "import", path, "--out=x.h5", "--overwrite", *flags)
        assert code == 0, error
        store = dt_cnt.open_store("x.h5")
        assert store.lengths.tolist() == LENGTHS
        assert_equal(store.actions, ACTION)
        return store, out

    return run


@pytest.mark.parametrize("form", WRITERS)
def test_each_form_comes_back_value_for_value(form, imported):
    store, _ = imported(WRITERS[form]())
    other = "goal" if form.startswith(("le", "ro")) else "keypoint"
    assert_equal(store[1].observations, {other: GOAL[3:8], "state": STATE[3:8]})
    assert_equal(store.rewards, ACTION[:, 0] if form.startswith(("le", "ro")) else None)
    if form == "robomimic":
        assert store.terminated.tolist() == [n > 2 for n in LENGTHS]
        assert_equal(store[1].final["state"], -STATE[7])


def test_pictures_that_are_stored_as_floats_are_read(imported):
    store, _ = imported(write_zarr(img=PICTURES.astype("f4")))
    assert_equal(store[0].observations["img"], PICTURES[:3], strict=True)


def test_the_environment_or_the_user_picks_the_columns(imported):
    path = write_lerobot("v3.0")
    assert_equal(imported(path, "--env=Arm-v0")[0][0].observations, GOAL[:3])
    found = imported(path, "--env=Arm-v0", "--env-args", "parts=true")[0][0].observations
    assert_equal(found, {"agent_pos": STATE[:3], "goal": GOAL[:3]})
    store, out = imported(path, "--columns", "observation=st*")
    assert_equal(store[0].observations, STATE[:3])
    assert "left out: observation.goal" in out


def test_the_keys_of_the_tasks_dict_need_no_question(cli):
    path = write_zarr(agent_pos=STATE, goal=GOAL)
    flags = "--env=Arm-v0", "--env-args", "parts=true", "--eval-episodes=0", "--out=run"
    assert cli(*TRAIN, "--data", path, *flags)[0] == 0
    assert_equal(trained_on()[0].observations, {"agent_pos": STATE[:3], "goal": GOAL[:3]})


def test_two_columns_that_fit_are_not_guessed_between(refused):
    message = refused("prepare-data", "import", write_zarr(agent_pos=-GOAL), "--env=Arm-v0")
    assert "agent_pos (3 numbers)" in message
    assert "--columns observation=" in message


@pytest.mark.parametrize("place", ["compressor", "filters"])
def test_a_pickled_column_is_not_loaded(place, cli):
    about = json.loads((file := Path(write_zarr(), "data/keypoint/.zarray")).read_text())
    codecs = {"compressor": {"id": "pickle"}, "filters": [{"id": "pickle"}]}
    file.write_text(json.dumps(about | {"compressor": None, place: codecs[place]}))
    file.with_name("0.0").write_bytes(b"cos\nmkdir\n(S'planted'\ntR.")
    assert "keypoint" in "".join(cli("prepare-data", "import", "demos.zarr")[1:])
    assert not Path("planted").exists()


@pytest.mark.parametrize("form", ["zarr 2", "lerobot 3"])
def test_damage_is_named(form, cli):
    path = WRITERS[form]()
    victim = "data/action/1.0" if form == "zarr 2" else "data/chunk-000/file-001.parquet"
    Path(path, victim).write_bytes(b"version https://git-lfs")
    code, _, error = cli("prepare-data", "import", path)
    assert (code, path in error) == (2, True), error


def test_a_change_to_a_zarr_store_is_other_data(cli):
    assert cli(*TRAIN, "--data", write_zarr(), "--out=run")[0] == 0
    write_zarr(state=-STATE)
    assert "other data" in cli(*TRAIN, "--data=demos.zarr", "--out=run")[2]


def test_the_real_push_t_data(real_sample, cli):
    path = real_sample.parent / "pusht/pusht_lowdim.npz"
    assert cli("prepare-data", "import", path, "--out=x.h5")[0] == 0
    store = dt_cnt.open_store("x.h5")
    assert (len(store), store.steps, store.rewards) == (206, 25_650, None)


def test_data_without_rewards_is_kept_as_such_and_copied_by_default(cli, refused):
    columns = flat(list(play(gymnasium.make("Pendulum-v1"))))
    rewards = columns.pop("rewards")
    save("x.npz", columns)
    assert cli(*TRAIN, "--data=x.npz", "--env=Pendulum-v1", "--out=run")[0] == 0
    assert json.loads(Path("run/config.json").read_text())["settings"]["preset"] == "demos"
    with h5py.File(path := trained_on().path) as file:
        assert "rewards" not in file
    assert "no rewards" in cli("prepare-data", "info", path)[1]
    assert "The fingerprint matches" in cli("prepare-data", "verify", path)[1]
    assert cli("report", "run")[0] == 0
    for policy in ("dt", "iql"):
        assert f"--policy {policy} needs rewards" in refused(
            *TRAIN, "--data=x.npz", "--policy", policy
        )
    save("y.npz", columns | {"reward": rewards})
    assert cli(*TRAIN, "--data=y.npz", "--out=rewarded")[0] == 0
    assert_equal(trained_on("rewarded").rewards, rewards)


@pytest.mark.parametrize("flags", [(), ("--columns", "observation=keypoint,*state")])
def test_a_replay_buffer_shows_no_policy_the_future(imported, flags):
    store, _ = imported(write_zarr(next_state=-STATE, next_keypoint=-GOAL, done=FRAME > 1), *flags)
    assert set(store.spaces.observation.parts) == {"state", "keypoint"}
    assert_equal(store[0].final, {"state": -STATE[2], "keypoint": -GOAL[2]})


def test_demonstrations_that_all_last_as_long_ran_out_of_time(cli):
    with h5py.File("demos.hdf5", "w") as file:
        for n, steps in enumerate([4, 4, 4, 2]):
            demo = file.create_group(f"data/demo_{n}")
            demo.update({"obs/state": STATE[:steps], "actions": ACTION[:steps]})
            demo["dones"] = np.arange(steps) == steps - 1
    cli("prepare-data", "import", "demos.hdf5", "--out=x.h5")
    assert dt_cnt.open_store("x.h5").terminated.tolist() == [False, False, False, True]
