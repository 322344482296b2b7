"""What a file holds is neither changed nor merged, and its episodes end where it says."""

import json
import pickle
from decimal import Decimal
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal

import dt_cnt
from dt_cnt.data import importer
from dt_cnt.data.formats import roles
from dt_cnt.data.joining import joined
from dt_cnt.data.source import ReadOptions
from examples.play_onnx import TYPES
from tests.data.logs import RNG, imported, lerobot, log, saved, trained, zarr_store
from tests.gym import TRAIN, trained_on

X = RNG.normal(size=20)


@pytest.mark.parametrize(
    "ids", [("1.1", "1.10"), ("007", "7"), ("1e3", "1000"), (10**20, 10**20 + 1), ("a", "A")]
)
def test_episodes_that_are_spelt_apart_stay_apart(ids):
    rows = "".join(f"{ids[i % 2]},{i},0,{i % 2}\n" for i in range(6))
    assert sorted(imported(saved("episode,obs,action,reward\n" + rows), "time=-").returns) == [0, 3]


def test_episode_numbers_that_restart_for_each_user_are_not_merged():
    rows = np.arange(20)
    columns = {"user": rows // 10, "episode": rows // 5 % 2}
    with pytest.raises(dt_cnt.UserError, match=r"row 11 of episode returns.*episode=USER,episode"):
        imported(log(**columns))
    assert imported("log.csv", "episode=user,episode").lengths.tolist() == [5] * 4
    assert imported("log.csv", "time=-").lengths.tolist() == [10] * 2
    assert imported(log(**columns, done=rows % 5 == 4)).lengths.tolist() == [5] * 4


def test_a_policy_returns_a_label_with_its_leading_zeros():
    path = log(action=["007", "012", "007", "012", None] * 4)
    store = imported(path, "choices=action")
    assert store.spaces.action.choices()[store.actions].tolist() == ["007", "012"] * 8
    assert trained(path, columns=["choices=action"]).act({"obs_x": 0.0}) in ("007", "012")
    with pytest.raises(dt_cnt.UserError, match="action_0 has labels with leading zeros"):
        imported(log(action=None, action_0="007", action_1=1), "choices=action_*")


@pytest.mark.parametrize("codes", [("007", "7"), (str(10**22), str(10**22 + 1))])
def test_codes_that_are_one_number_are_not_merged(codes):
    path = saved("obs,action,reward\n1,{},1\n2,{},1\n".format(*codes))
    with pytest.raises(dt_cnt.UserError, match="choices="):
        imported(path)
    assert imported(path, "choices=action").spaces.action.names == codes
    with pytest.raises(dt_cnt.UserError, match="two ways"):
        imported(saved("obs,action,reward\n1,1.1,1\n2,1.10,1\n"), "choices=action")


def test_columns_that_differ_in_a_slash_stay_apart():
    policy = trained(log(**{"obs_x": None, "obs_a/b": X, "obs_a.b": -X}))
    assert sorted(x[0, 0] for x in trained_on()[0].observations.values()) == pytest.approx(
        sorted([X[0], -X[0]])
    )
    assert policy.act({"obs_a/b": 1, "obs_a.b": 2}) in (0, 1)


@pytest.mark.parametrize(
    ("seen", "rewards", "right"),
    [
        ("0,5", "950 1.250 12.000", None),
        ("1", "950 1.250 12.000", None),
        ("1", "950 1,250 12,000", None),
        ("0.5", "950 1,250 12,000", None),
        ("0,5", "950 1,250 12,000", [950, 1.25, 12]),
        ("2.1", "950 1.250 12.000", None),
        ("0.5", "9.500 1.250 12.000", [9.5, 1.25, 12]),
    ],
)
def test_a_mark_that_may_separate_thousands_is_read_only_if_the_file_settles_it(
    seen, rewards, right
):
    path = saved("obs;action;reward\n" + "".join(f"{seen};0;{x}\n" for x in rewards.split()))
    if right:
        assert imported(path).rewards.tolist() == right
    else:
        with pytest.raises(dt_cnt.UserError, match="row 2 of reward"):
            imported(path)


def two_logs(**changes):
    table = pd.read_csv(log("a.csv", action=None, action_gas=1 + X**2, action_steer=-1.5))
    return table.assign(**{"obs_x": X} | changes)


def test_sources_are_joined_by_their_columns_names():
    two_logs()[["action_steer", "reward", "action_gas", "obs_x", "episode"]].to_csv("b.csv")
    trained(["a.csv", "b.csv"], columns=["action=action_*"])
    assert trained_on().actions == pytest.approx(np.array([[1 + x**2, -1.5] for x in [*X, *X]]))


def test_a_tasks_observation_is_joined_by_name_too():
    seen = {"obs_0": X, "obs_1": X**2, "obs_2": X**3, "obs_x": None, "action": X / 9}
    pd.read_csv(log("a.csv", **seen)).assign(reward=2).iloc[:, ::-1].to_csv("b.csv")
    trained(["a.csv", "b.csv"], env="Pendulum-v1")
    store = trained_on()
    assert store[4].observations == pytest.approx(store[0].observations)


def test_sources_that_disagree_are_refused(cli):
    def refusal(table):
        table.to_csv("b.csv")
        code, _, error = cli(*TRAIN, "--data", "a.csv", "b.csv", "--columns", "action=action_*")
        assert code == 2
        return error

    assert "action_brake" in refusal(two_logs().rename(columns={"action_gas": "action_brake"}))
    assert "mostly the same episodes" in refusal(pd.read_csv("a.csv")[:15])
    second = two_logs(obs_light="Day")
    pd.read_csv("a.csv").assign(obs_light="day").to_csv("a.csv")
    assert "'day' looks like 'Day'" in refusal(second)


ROWS = np.arange(20)
DATES = pd.date_range("2024-01-01", periods=20, unit="s")


def joined_parts(cut, **columns):
    table = pd.read_csv(log(**columns))
    table[:cut].to_csv("a.csv")
    table[cut:].to_csv("b.csv")
    return joined([importer.Import.of(name, ReadOptions()).cached() for name in ("b.csv", "a.csv")])


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"step": ROWS % 5},
        {"done": ROWS % 5 == 4},
        {"episode": ROWS % 2, "date": DATES},
        {"episode": ["ann"] * 20},
    ],
)
def test_an_episode_that_is_split_across_two_files_is_refused(columns):
    with pytest.raises(dt_cnt.UserError, match=r"Episode \w+ has not ended in .*seems to continue"):
        joined_parts(12, **columns)


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"episode": ROWS // 5 % 2},
        {"episode": 7 + ROWS // 5 % 2, "step": ROWS % 5},
        {"episode": ROWS // 5 % 2, "date": DATES, "done": ROWS % 10 == 4},
        {"episode": 7 + ROWS // 5 % 2, "date": DATES, "truncated": ROWS % 5 == 4},
    ],
)
def test_files_of_whole_episodes_are_joined_even_if_they_reuse_names(columns):
    assert joined_parts(10, **columns).lengths.tolist() == [5] * 4


def test_sources_may_share_episodes_that_are_common_in_each():
    trained([log("a.csv", obs_x=1), log("b.csv", rows=30, obs_x=1)])
    assert len(trained_on()) == 10


@pytest.mark.parametrize("dropped", [[], ["episode"], ["episode", "step"], ["done"]])
def test_the_outcome_in_a_last_row_without_an_action_is_kept(dropped):
    ends = [(e, n, n, None, 100, 1) for e, n in enumerate([3, 5, 4])]
    rows = [row for end in ends for row in [*((end[0], t, t, 1, 1, 0) for t in range(end[1])), end]]
    names = "episode", "step", "obs_x", "action", "reward", "done"
    pd.DataFrame(rows, columns=names).drop(columns=dropped).to_csv("log.csv")
    store = imported("log.csv")
    assert (store.returns.tolist(), store.terminated.tolist()) == ([103, 105, 104], [True] * 3)
    assert [episode.final["obs_x"][0] for episode in store] == [3, 5, 4]


@pytest.mark.parametrize("marks", ["done", "done and a reused number", "nothing"])
@given(st.lists(st.integers(2, 6), min_size=2, max_size=6))
def test_times_that_start_again_cut_the_rows_in_their_order(marks, tmp_path_factory, lengths):
    steps = np.concatenate([np.arange(n) for n in lengths])
    time = 0.1 * steps + 0.01 * (marks != "nothing") * np.random.default_rng(0).random(len(steps))
    columns = {"time": time, "obs_x": steps, "episode": 0 if "number" in marks else None}
    columns["done"] = None if marks == "nothing" else np.roll(steps == 0, -1)
    store = imported(log(tmp_path_factory.mktemp("times") / "a.csv", len(steps), **columns))
    assert [e.observations["obs_x"].ravel().tolist() for e in store] == [
        [*range(n)] for n in lengths
    ]


def test_a_time_that_falls_with_no_flag_is_not_guessed_to_be_a_new_episode():
    with pytest.raises(dt_cnt.UserError, match="row 4 of time goes back"):
        imported(log(rows=6, episode=None, time=[0, 2, 4, 1, 3, 5]))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("0,1,0,1,0\n1,2,1,1,0\n,,,2,", "row 3 of action is missing"),  # a row of totals
        ("0,1,0,1,0\n1,2,1,5,1\n2,3,,5,1", "row 3 of reward follows its episode's end"),
        ("2,1,0,1,1\n1,1,0,1,0\n0,1,0,1,0\n" * 2, "of step repeats"),  # newest first
    ],
)
def test_rows_that_could_be_misread_are_refused(rows, cause):
    with pytest.raises(dt_cnt.UserError, match=cause):
        imported(saved(f"step,obs,action,reward,done\n{rows}"))


def test_depths_decimals_and_a_constant_of_an_episode_keep_their_values():
    depths = RNG.uniform(0.3, 3.3, (4, 16, 16, 1)).astype("f4")
    assert_equal(imported(zarr_store([4], img=depths, action=X[:4]))[0].observations, depths)
    prices = pd.DataFrame({"obs": 0, "action": [Decimal("19.99"), Decimal("14.99")]})
    store = dt_cnt.write_store("y.h5", prices, columns={"choices": "action"})
    assert store.spaces.action.values == (14.99, 19.99)
    Path("a.pkl").write_bytes(pickle.dumps([{"obs": X, "actions": X, "mass": 2.5}]))
    with pytest.raises(dt_cnt.UserError, match="mass should have a row for each step"):
        imported("a.pkl", "observation=obs,mass")


def test_the_order_of_rows_comes_from_an_index_of_dates_and_never_from_folders():
    table = pd.read_csv(log(reward=np.arange(20)))
    table.index = pd.date_range("2024-01-01", periods=20)[:]
    assert dt_cnt.write_store("y.h5", table[::-1]).rewards.tolist() == [*range(20)]
    table.to_parquet("parts", partition_cols=["action"], index=False)
    with pytest.raises(dt_cnt.UserError, match="need a time column"):
        imported("parts")


def test_an_unfinished_run_keeps_its_store_when_the_reader_changes(monkeypatch, cli):
    assert cli(*TRAIN, "--data", log(), "--out=run", "--checkpoint-every=1")[0] == 0
    Path("run/result.json").unlink()
    monkeypatch.setattr(importer, "READER_VERSION", -1)
    monkeypatch.setitem(roles.STANDARD_NAMES, "episode", "nothing")
    assert cli(*TRAIN, "--data=log.csv", "--out=run")[0] == 0
    assert len([*Path("data/cache").glob("*.h5")]) == 1


def test_one_pickled_entry_may_hold_several_episodes():
    ends = np.isin(np.arange(20), [3, 11, 19])
    entry = {"observations": X, "actions": X, "rewards": X, "terminals": ends}
    Path("a.pkl").write_bytes(pickle.dumps([entry]))
    assert imported("a.pkl").lengths.tolist() == [4, 8, 8]


@pytest.mark.parametrize(
    ("choices", "columns"),
    [
        ([10, 20, 50], []),
        ([10.0, 20.0, 50.0], []),
        ([1001, 9000, 2_000_500], []),
        ([4.5, 9.99, 19.99], ["choices=action"]),
    ],
)
def test_a_policy_and_its_export_take_only_the_logged_choices(choices, columns, cli):
    policy = trained(log(rows=30, action=choices * 10), columns=columns)
    assert {policy.act({"obs_x": 1}) for _ in range(40)} == set(choices)
    assert policy.act({"obs_x": 1}, executed=choices[1]) in choices
    with pytest.raises(dt_cnt.UserError, match="46"):
        policy.act({"obs_x": 1}, executed=46)
    assert trained_on().actions.tolist() == choices * 10
    shown = cli("prepare-data", "info", trained_on().path)[1]
    assert f"Actions: {choices[0]:g}: 33.3%, {choices[1]:g}: 33.3%" in shown
    assert cli("prepare-data", "export", trained_on().path, "--to=minari", "--out=a-v0")[0] == 0
    assert imported("a-v0").actions.tolist() == choices * 10


def test_a_critic_learns_the_best_logged_price_and_the_export_names_it(cli):
    prices = RNG.choice([1000, 3000, 9000], 200)
    path = log(rows=200, episode=None, action=prices, reward=-1.0 - (prices != 3000))
    chosen = {"policy": "cql", "steps": 100, "batch_size": 32, "optim.lr": 0.01, "cql.alpha": 0}
    assert trained(path, columns=["episode=-"], **chosen).act({"obs_x": 5}) == 3000
    assert cli("export-policy", "run")[0] == 0
    session = onnxruntime.InferenceSession("run/model.onnx")
    inputs = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    about = json.loads(session.get_modelmeta().custom_metadata_map["dt_cnt"])
    assert about["categories"]["action"][session.run(None, inputs)[0].argmax()] == 3000


def test_a_store_of_the_last_release_gets_only_its_logged_choices():
    policy = trained(str(Path(__file__).parents[1] / "released/v9/prices.h5"))
    policy.act({"obs m.s": 1, "obs_mode": "eco"})
    assert len(policy.probabilities) == 3


def test_several_columns_of_choices_allow_the_logged_combinations():
    log(action=None, price=[9.99, 19.99] * 10, coupon=[0, 5] * 10, shop=[3, 70, 70, 3] * 5)
    roles = ["action=price,coupon", "observation=shop", "choices=price,coupon,shop"]
    policy = trained("log.csv", columns=roles)
    assert {tuple(policy.act({"shop": 70})) for _ in range(30)} == {(9.99, 0), (19.99, 5)}
    with pytest.raises(dt_cnt.UserError, match=r"4, which is not in Choices\(3, 70\)"):
        policy.act({"shop": 4})


LENGTHS = np.array([3, 9, 1, 9, 9, 5, 9])
STEP = np.concatenate([np.arange(n) for n in LENGTHS])
LAST = np.roll(STEP == 0, -1)


@pytest.mark.parametrize("flag", ["done", "terminated", "truncated", None])
@pytest.mark.parametrize("form", ["zarr", "table"])
def test_where_every_step_costs_the_shortest_episode_sets_the_target(form, flag):
    cut = STEP == 8
    flags = {flag: cut if flag == "truncated" else LAST & ~cut} if flag else {}
    steps = {"state": 1.0 * STEP, "action": 1 * LAST, "reward": -np.ones(len(STEP))} | flags
    if form == "zarr":
        store = imported(zarr_store(LENGTHS.cumsum(), **steps))
    else:
        store = imported(log(rows=len(STEP), episode=(STEP == 0).cumsum(), obs_x=None, **steps))
    assert store.terminated.tolist() == (LENGTHS < 9).tolist()
    assert trained("x.h5", policy="dt", **{"eval.target_quantile": 1}).default_target == -1


@pytest.mark.parametrize("episode", [np.arange(20) // 5, None])
def test_done_ends_episodes_that_all_have_one_length(episode, cli):
    assert imported(log(episode=episode, done=np.arange(20) % 5 == 4)).terminated.all()
    assert "20 transitions in 4 episodes\n" in cli("prepare-data", "info", "x.h5")[1]


def test_done_at_the_tasks_own_time_limit_is_no_termination():
    steps = {f"obs_{i}": np.zeros(400) for i in range(3)} | {"action": 0.5, "reward": -1}
    table = pd.DataFrame(steps | {"done": np.arange(400) % 200 == 199})
    assert not dt_cnt.write_store("x.h5", table, env=gymnasium.make("Pendulum-v1")).terminated.any()


def test_act_takes_the_datas_own_names():
    policy = trained(lerobot())
    plain = policy.act(np.array([0.5, -0.5]))
    policy.reset(seed=0)
    assert_equal(policy.act({"observation.state": [0.5, -0.5]}), plain)
    policy = trained(log(**{"obs m/s": X}), out="other")
    assert policy.act(pd.read_csv("log.csv").iloc[0]) in (0, 1)
    with pytest.raises(dt_cnt.UserError, match="obs km/h"):
        policy.act({"obs_x": 0, "obs km/h": 1})


def test_info_is_short_and_speaks_of_no_limit_or_task_that_is_not_there(cli):
    out = cli("prepare-data", "info", log(rows=1000, action=np.arange(1000) ** 2))[1]
    assert out.count("%") == 18
    assert "and 982 rarer ones" in out
    assert not any(words in out for words in ("step limit", "unnamed", "other "))
    assert repr(imported("log.csv")).startswith("data that names no environment, 1,000 steps")
