"""A column has a role by a plain name, by its format or by --columns. Else the reader asks."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_equal

import dt_cnt
from tests.data.logs import (
    RNG,
    imported,
    lerobot,
    log,
    question,
    robomimic,
    saved,
    trained,
    zarr_store,
)
from tests.gym import TRAIN
from tests.helpers import ROOT

X = RNG.normal(size=20)
LAST = np.arange(20) % 5 == 4


@pytest.mark.parametrize(
    ("columns", "doubtful"),
    [
        ({"T": X}, "T"),
        (
            {"action": None, "action_id": np.arange(20) % 2, "action_propensity": 0.5},
            "action_propensity",
        ),
        ({"action_cost": X}, "action_cost"),
        ({"obs_new_x": X}, "obs_new_x"),
        ({"obs_x_tp1": X}, "obs_x_tp1"),
        ({"obs_next_x": X}, "obs_next_x"),
        ({"obs_price": X, "obs_price_next": -X}, "obs_price_next"),
        ({"obs_x": None, "obs": X, "obs2": X}, "obs2"),
        ({"reward": None, "total_reward": X}, "total_reward"),
        ({"reward": None, "profit, net": X}, "profit, net"),
        ({"isDone": LAST}, "isDone"),
        ({"done": LAST, "TimeLimit.truncated": LAST}, "TimeLimit.truncated"),
        ({"obs_x": None, "state_before": X, "state_after": X}, "state_after"),
        ({"obs_x": None, "obs_t": X, "obs_t+1": X}, "obs_t+1"),
        ({"obs_x": None, "state": X, "state'": X}, "state'"),
    ],
)
def test_a_doubtful_column_is_asked_about_and_the_offered_line_leaves_it_out(columns, doubtful):
    message, line = question(log(**columns))
    assert f"{doubtful} may hold" in message
    assert "episode (integers)" in message
    store = imported("log.csv", *line)
    assert store.provenance.columns.left_out == (doubtful,)
    assert (store.lengths.tolist(), store.actions.tolist()) == ([5] * 4, [0, 1] * 10)


@pytest.mark.parametrize("given", [(), ("observation=obs*",)])
def test_new_users_are_kept_only_when_they_are_named(given):
    log(obs_x=None, obs_users=X, obs_new_users=X**2)
    assert "obs_new_users may hold" in question("log.csv", *given)[0]
    store = imported("log.csv", "observation=obs_users,obs_new_users")
    assert (len(store), set(store.spaces.observation.parts)) == (4, {"obs_users", "obs_new_users"})


def test_a_forecast_does_not_turn_episodes_into_shuffled_rows():
    with pytest.raises(dt_cnt.UserError, match="obs_x_next mostly differs"):
        imported(log(obs_x_next=X))
    assert len(imported("log.csv", "ignore=obs_x_next")) == 4
    assert len(imported("log.csv", "observation=obs_x,obs_x_next")) == 4


def test_an_outcome_is_never_offered_as_the_action_or_the_observation():
    log(action=None, reward=None, obs_x=None, stock=X, price=np.arange(20) % 3, profit=X)
    message, line = question("log.csv")
    assert line == ["action=NAME", "observation=NAME"]
    assert "price (integers), profit (numbers)" in message
    assert question("log.csv", "action=price", "reward=profit")[1][-1] == "observation=NAME"
    with pytest.raises(dt_cnt.UserError, match="no column NAME"):
        imported("log.csv", *line)


def test_rows_with_no_episode_column_are_not_taken_for_one_episode_beside_an_id():
    assert (
        "patient may hold the episode"
        in question(log(episode=None, time=np.arange(20), patient=np.arange(20) // 5))[0]
    )


@pytest.mark.parametrize(
    "text",
    [
        "state_0,action,reward,done,terminal\n1,0,1,0,0\n2,1,1,1,0\n3,0,1,0,0\n4,1,1,1,1\n",
        "obs,action,reward,done,date,time\n2,1,1,1,2024-01-02,00:10\n1,0,1,0,2024-01-01,23:50\n"
        "3,0,1,0,2024-01-02,00:20\n4,1,1,1,2024-01-02,00:30\n",
    ],
)
def test_two_plain_names_for_one_role_get_a_line_that_works(text):
    store = imported("log.csv", *question(saved(text))[1])
    assert (store.lengths.tolist(), store.actions.tolist()) == ([2, 2], [0, 1, 0, 1])


def test_a_t_that_is_no_count_does_not_reorder_the_rows():
    with pytest.raises(dt_cnt.UserError, match="of t falls"):
        imported(log(t=20 + X))
    assert len(imported("log.csv", "time=t")) == 4
    assert imported("log.csv", "time=-").actions.tolist() == [0, 1] * 10


def test_a_wildcard_takes_no_column_that_has_another_role():
    store = imported(log(speed=X, done=LAST, next_speed=X), "observation=*")
    assert set(store.spaces.observation.parts) == {"obs_x", "speed"}
    log(action=None, action_gas=X, action_brake=X, action_prob=0.5)
    assert imported("log.csv", "action=action_*").spaces.action.size == 2


def test_numbered_columns_go_by_their_numbers():
    masks = {f"mask_{i}": int(i == 2) for i in sorted(range(12), key=str)}
    assert imported(log(action=2, **masks))[0].observations["action_mask"][0].argmax() == 2


def test_isaac_labs_copy_of_the_action_is_left_out():
    demo = {"actions": X[:, None], "obs/eef_pos": -X[:, None], "initial_state/pose": X[None]}
    store = imported(robomimic([demo | {"obs/datagen_info/target_eef_pose/arm": X[:, None]}] * 2))
    assert_equal(store[0].observations, -X[:, None])
    assert "obs/datagen_info/target_eef_pose/arm" in store.provenance.columns.left_out
    assert "obs/debug/goal may" in question(robomimic([demo | {"obs/debug/goal": X}]))[0]


def test_the_date_changes_no_action_of_a_robot():
    pose, clock = RNG.normal(size=(20, 2)), 1.67e9 + np.arange(20.0)
    policy = trained(zarr_store([10, 20], action=pose, robot_eef_pose=pose, timestamp=clock))
    now = policy.act({"robot_eef_pose": pose[0], "timestamp": clock[0]})
    policy.reset(seed=0)
    assert_equal(policy.act({"robot_eef_pose": pose[0], "timestamp": clock[0] + 3e7}), now)
    path = zarr_store([10, 20], action=pose, state=pose, robot_eef_pose_target=pose)
    assert "robot_eef_pose_target may" in question(path)[0]


def test_a_lerobot_file_by_itself_keeps_its_reward_and_its_end():
    ends = np.arange(8) % 4 == 3
    lerobot(**{"next.reward": 1.0 * ends, "next.done": ends, "task_index": [0] * 8})
    store = imported("set/data/chunk-000/episode_000000.parquet")
    assert (store.returns.tolist(), store.terminated.tolist()) == ([1], [True])
    assert store.provenance.columns.left_out == ("index", "task_index")


def test_what_was_left_out_is_shown_at_every_training_and_kept_in_the_run(cli):
    lerobot(task_index=[0] * 4 + [1] * 4)
    for command in (
        [*TRAIN, "--out=a", "--data"],
        [*TRAIN, "--out=b", "--data"],
        ["prepare-data", "info"],
    ):
        out = cli(*command, "set")[1]
        for said in "left out: timestamp", "observation.state, task":
            assert said in out
    kept = json.loads(Path("b/config.json").read_text())["data"]["columns"]
    assert kept["roles"]["observation"] == ["observation.state", "task"]
    assert "task_index" in kept["left_out"]


def test_failed_demonstrations_filter_keys_and_empty_rewards_are_named():
    path = robomimic([{"actions": X, "obs/x": X, "rewards": 0 * X}] * 3, success=False)
    with h5py.File(path, "r+") as file:
        file["mask/valid"] = np.array([b"demo_2"])
    notes = " ".join(imported(path).provenance.notes)
    assert all(x in notes for x in ("3 demonstrations are marked as failed", "mask/valid", "zero"))


def test_the_documented_robomimic_command_takes_robomimics_default_keys():
    default = ["object", "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos"]
    keys = [*default, "robot0_eef_vel_lin", "robot0_gripper_qvel", "robot0_joint_pos"]
    path = robomimic([{"actions": X} | {f"obs/{key}": X for key in keys}])
    flag = re.search(r"lift.hdf5 .*--columns (\S+)", (ROOT / "docs/demonstrations.md").read_text())
    assert list(imported(path, flag[1]).spaces.observation.parts) == default


def test_logged_probabilities_are_kept_and_shown_to_no_policy():
    store = imported(log(action_prob=np.where(LAST, 0.25, 0.5)))
    assert store[1].propensities.tolist() == [0.5] * 4 + [0.25]
    assert set(store.spaces.observation.parts) == {"obs_x"}
    with pytest.raises(dt_cnt.UserError, match="row 5 of propensity is no probability"):
        imported(log(propensity=np.where(LAST, 25, 0.5)))


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean"),
    [
        ("d3rlpy-v1/cartpole_v1.1.0.h5", 1582, None, 63.1),
        ("stable-baselines/expert_pendulum.npz", 100, None, -149.87),
        ("imitation/pendulum_final.npz", 56, None, -189.40),
        ("berkeley/expert_data_HalfCheetah-v4.pkl", 2, None, 4034.8),
        ("coach/acrobot_dataset.csv", 30, None, -326.2),
        ("isaaclab/annotated_dataset.hdf5", 10, 2163, None),
        ("robomimic/aggr_dataset.hdf5", 19, 2280, 394.7),
        ("robomimic/bctraj_10train_1valid.hdf5", 11, None, 448.2),
        ("demogen/bear.zarr", 3, 198, None),
    ],
)
def test_real_files_of_other_projects_train(name, episodes, steps, mean, real_sample):
    trained(str(real_sample.parent / "others" / name), policy="bc", **{"model.context": 1})
    data = json.loads(Path("run/config.json").read_text())["data"]
    assert (data["episodes"], data["steps"]) == (episodes, steps or data["steps"])
    assert data["mean_return"] == (mean and pytest.approx(mean, abs=0.05))
    assert not any("datagen_info" in name for name in data["columns"]["roles"]["observation"])
