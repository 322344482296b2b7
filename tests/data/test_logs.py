"""Logs as their owners keep them: tables, and other libraries' lists of episodes."""

import importlib
import json
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal
from pyarrow import csv, parquet

import dt_cnt
from tests.data.logs import imported, saved
from tests.gym import SHORT, TRAIN, contents, trained_on

LOG = """\
episode,time,state_temp,state_mode,action,reward,done
a,2024-01-01 09:00,20.5,eco,0.5,1,false
a,2024-01-01 10:00,21.5,boost,1.5,2,true
a,2024-01-01 11:00,22.5,eco,,,
b,2024-01-01 09:00,18.25,eco,-1.0,3,false
b,2024-01-01 10:00,19.0,eco,0.25,4,false
b,2024-01-01 11:00,17.0,boost,0.75,5,false
"""
EXPECTED = [
    ({"state_mode": [1, 0], "state_temp": [[20.5], [21.5]]}, [[0.5], [1.5]], [1, 2], True),
    (
        {"state_mode": [1, 1, 0], "state_temp": [[18.25], [19], [17]]},
        [[-1], [0.25], [0.75]],
        [3, 4, 5],
        False,
    ),
]


def table():
    return csv.read_csv(saved(LOG))


FORMS = {
    "plain": lambda: saved(LOG),
    "Excel": lambda: saved(
        "\ufeff" + LOG.replace("\n", "\r\n").replace("false", "FALSE") + ",,,,,,\r\n"
    ),
    "European": lambda: saved(LOG.replace(",", ";").replace(".", ",")),
    "slashes": lambda: saved(LOG.replace("2024-01-", "2024/01/") + "  \n"),
    "spaced": lambda: saved(LOG.replace(",", " , ")),
    "tabs": lambda: saved(LOG.replace(",", "\t"), "log.tsv"),
    "parquet": lambda: parquet.write_table(table(), "log.parquet") or "log.parquet",
    "json": lambda: saved(
        "\n".join(json.dumps(r, default=str) for r in table().to_pylist()), "l.jsonl"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_episodes(form):
    store = imported(FORMS[form]())
    assert_equal(contents(store), EXPECTED)
    assert_equal(store[0].final, {"state_mode": 1, "state_temp": [22.5]})
    assert store.spaces.observation.parts["state_mode"].names == ("boost", "eco")


@given(st.permutations(LOG.splitlines()[1:]))
def test_the_order_of_the_rows_changes_nothing(tmp_path_factory, rows):
    path = saved("\n".join([LOG.splitlines()[0], *rows]), tmp_path_factory.mktemp("log") / "a.csv")
    assert_equal(sorted(contents(imported(path)), key=lambda e: len(e[1])), EXPECTED)


def test_an_accent_may_be_a_code_of_its_own():
    store = imported(saved(LOG.replace("eco", "e\u0301co", 1).replace("eco", "\u00e9co")))
    assert_equal(contents(store), EXPECTED)
    assert store.spaces.observation.parts["state_mode"].checked(["e\u0301co"], "It") == [1]


def test_a_table_in_memory_with_names_of_its_own():
    own = table().rename_columns(["run", "when", "state_temp", "state_mode", "u", "gain", "done"])
    roles = {"episode": "run", "time": "when", "action": "u", "reward": ["gain"]}
    assert_equal(contents(dt_cnt.write_store("x.h5", own, columns=roles)), EXPECTED)


@pytest.mark.parametrize("words", ["text", "categories"])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_of_pandas_or_polars(library, words):
    module = importlib.import_module(library)
    if library == "pandas":  # sorted, so that it has an index to carry along
        frame = module.read_csv(saved(LOG), parse_dates=["time"]).sort_values("state_temp")
        frame = frame.astype({"state_mode": "category"}) if words == "categories" else frame
    else:
        frame = module.read_csv(saved(LOG), try_parse_dates=True)
        frame = frame.cast({"state_mode": module.Categorical}) if words == "categories" else frame
    found = contents(dt_cnt.write_store("x.h5", frame))
    assert_equal(sorted(found, key=lambda episode: len(episode[1])), EXPECTED)


def test_with_an_environment_the_columns_are_joined_in_order():
    columns = {
        "obs_0": [1, 2],
        "obs_1": [3, 4],
        "obs_2": [5, 6],
        "action": [0.5, 1],
        "reward": [0, 1],
    }
    store = dt_cnt.write_store("x.h5", pa.table(columns), env=gymnasium.make("Pendulum-v1"))
    assert_equal(store[0].observations, [[1, 3, 5], [2, 4, 6]])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("19.0", "inf", "row 5 of state_temp is infinite"),
        ("19.0", "19 C", "row 5 of state_temp '19 C' is not a plain number"),
        ("19.0", '"1,900"', "row 5 of state_temp '1,900'"),
        ("0.25,4", ",4", "row 5 of action is missing"),
        ("0.25,4", "0.25,nan", "row 5 of reward is missing"),
        ("b,2024-01-01 10:00", "b,2024-01-01 09:00", "row 5 of time repeats within an episode"),
        ("2024-01-01", "01/02/2024", "a date such as"),
        ("19.0,eco", "19.0,Eco", "looks like 'Eco'"),
        ("episode,time", "Our plant\nepisode,time", "first line"),
        ("true", "maybe", "row 2 of done 'maybe' is neither"),
        ("state_", "", "--columns observation=NAME"),
        ("action", "valve", "--columns action=NAME"),
        ("reward", "total_reward", "total_reward may hold the reward"),
        ("state_mode", "state_temp", "two columns named state_temp"),
    ],
)
def test_what_is_unclear_is_refused_by_row_and_column(old, new, cause, refused):
    assert cause in refused("prepare-data", "import", saved(LOG.replace(old, new)))


def test_without_an_episode_column_flags_or_a_step_count_cut_the_rows():
    flagged = "obs,action,reward,done\n1,0,1,0\n2,1,1,1\n3,0,1,0\n4,0,1,0\n5,1,1,1\n"
    counted = "obs,action,reward,step\n1,0,1,0\n2,1,1,1\n3,0,1,0\n4,0,1,1\n5,1,1,2\n"
    assert [imported(saved(text)).lengths.tolist() for text in (flagged, counted)] == [[2, 3]] * 2


def test_next_observations_show_where_episodes_end_and_that_rows_are_shuffled():
    def store(states):
        columns = {"state": states, "next_state": np.add(states, 1), "action": [0, 1] * 4}
        return dt_cnt.write_store("x.h5", pa.table(columns), overwrite=True)

    assert store([1, 2, 3, 11, 12, 13, 14, 15]).lengths.tolist() == [3, 5]
    assert store([14, 2, 11, 1, 13, 3, 15, 12]).shuffled


def test_columns_picks_the_arrays_of_an_npz():
    np.savez("a.npz", x=np.ones((4, 2)), u=[0, 1, 0, 1], pay=[1, 2, 3, 4], end=[0, 1, 0, 1], n=3)
    store = imported("a.npz", "observation=x", "action=u", "reward=pay", "terminated=end")
    assert (store.returns.tolist(), store.spaces.observation.shape) == ([3, 7], (2,))


def test_a_policy_takes_the_columns_names_and_words_and_stays_within_the_datas_actions(cli):
    wild = {"optim.lr": 1.0, "data": saved(LOG), "out": "run", "data.holdout": 0}
    policy = dt_cnt.load_policy(dt_cnt.train_gym(SHORT | wild)["run"])
    policy.reset()
    for temperature in (-1e3, 20, 1e3):
        assert -1 <= policy.act({"state_temp": temperature, "state_mode": "eco"}) <= 1.5
    with pytest.raises(dt_cnt.UserError, match="'turbo', which the data lacks"):
        policy.act({"state_temp": 20, "state_mode": "turbo"})
    assert cli("export-policy", "run")[0] == 0
    about = onnxruntime.InferenceSession("run/model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(about["dt_cnt"])["categories"] == {"observation/state_mode": ["boost", "eco"]}


def test_actions_may_be_words_and_the_policy_can_be_told_what_was_done():
    log = saved("obs,action,reward\n" + "0,open,0\n1,shut,1\n" * 5)
    policy = dt_cnt.load_policy(dt_cnt.train_gym(SHORT | {"data": log, "optim.lr": 0.1})["run"])

    def after(executed):
        policy.reset(seed=0)
        first = policy.act({"obs": 0})
        policy.act({"obs": 1}, executed=executed)
        return first, policy.probabilities.tolist()

    own, usual = after(None)
    assert after(own)[1] == usual != after({"open": "shut", "shut": "open"}[own])[1]


def test_new_logs_join_old_ones_with_the_words_of_both(cli, refused):
    old, new = saved(LOG), saved(LOG.replace("eco", "away"), "new.csv")
    assert cli(*TRAIN, "--data", old, new, "--out=run")[0] == 0
    names = np.array((store := trained_on()).spaces.observation.parts["state_mode"].names)
    words = [names[episode.observations["state_mode"]].tolist() for episode in store]
    assert words[::2] == [["eco", "boost"], ["away", "boost"]]
    assert "other data" in cli(*TRAIN, "--data", old, "--out=run")[2]
    saved(LOG.replace("eco", "off"), new)
    assert "other data" in cli(*TRAIN, "--data", old, new, "--out=run")[2]
    assert "same episodes" in refused(*TRAIN, "--data", old, old)


def test_one_long_episode_has_its_last_stretch_held_out():
    actions = np.r_[np.linspace(0, 1, 950), np.full(50, 11.0)]
    dt_cnt.write_store("x.h5", pa.table({"obs": np.zeros(1000), "action": actions, "r": actions}))
    assert dt_cnt.train_gym(SHORT | {"data": "x.h5"})["heldout_error"] > 9


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("planted"),)


@pytest.mark.parametrize("given", [(), ("observation=*obs*",)])
@pytest.mark.parametrize("later", ["next_obs_x", "obs_x_next", "Next Obs X"])
def test_the_next_observation_is_no_part_of_this_one(later, given):
    [found] = imported(saved(f"obs_x,{later},action,reward\n1,2,0.5,0\n2,3,1.5,1"), *given)
    assert_equal([found.frames, found.final], [{"obs_x": [[1], [2]]}, {"obs_x": [3]}])


def pickled(*changes):
    episode = {"observations": np.arange(3.0), "actions": np.arange(3.0) / 7}
    Path("a.pkl").write_bytes(pickle.dumps([episode | change for change in changes]))
    return "a.pkl"


def test_a_pickle_says_why_each_episode_ended():
    end, never = np.array([0, 0, 1]), np.zeros(3)
    assert imported(pickled({"dones": end})).terminated.tolist() == [True]
    assert imported(pickled({"dones": end, "timeouts": end})).terminated.tolist() == [False]
    equally_long = pickled({"terminated": end, "dones": end}, {"terminated": never, "dones": end})
    assert imported(equally_long).terminated.tolist() == [True, False]


def test_the_rewards_of_a_pickle_are_never_passed_over(refused):
    assert imported(pickled({"rew": np.ones(3)})).returns.tolist() == [3]
    assert imported(pickled({"Rewards": np.ones(3)})).returns.tolist() == [3]
    assert "the reward" in refused("prepare-data", "info", pickled({"reward_sum": np.ones(3)}))
    assert "objects" in refused("prepare-data", "info", pickled({"rewards": np.ones(3, object)}))


def test_a_pickled_list_is_read_and_no_code_in_one_runs(refused):
    seen = np.arange(8.0).reshape(4, 2)
    episode = {"observations": seen[:-1], "next_observations": seen[1:], "actions": seen[:3, :1]}
    episode |= {"rewards": [np.float32(1)] * 3, "terminals": np.array([False, False, True])}
    Path("a.pkl").write_bytes(pickle.dumps([episode]))
    [found] = imported("a.pkl")
    assert_equal([found.frames, found.final, found.terminated], [seen[:3], seen[3], True])
    Path("a.pkl").write_bytes(pickle.dumps([episode | {"infos": Planted()}]))
    assert "more than plain data" in refused("prepare-data", "import", "a.pkl")
    assert not Path("planted").exists()


def numbered(ids, flags, flag="terminated"):
    rows = (f"{id},{i},0.5,{i},{over}" for i, (id, over) in enumerate(zip(ids, flags, strict=True)))
    return saved("\n".join([f"episode,obs,action,reward,{flag}", *rows]))


@pytest.mark.parametrize("flag", ["terminated", "done", "truncated"])
def test_two_logs_in_one_file_may_use_the_same_numbers(flag):
    store = imported(numbered("0011100011", "0100100101", flag))
    found = sorted(episode.rewards.tolist() for episode in store)
    assert found == [[0, 1], [2, 3, 4], [5, 6, 7], [8, 9]]
    assert store.terminated.all() == (flag != "truncated")


def test_an_episode_of_one_step_does_not_merge_two_logs():
    found = [episode.rewards.tolist() for episode in imported(numbered("11221112", "01010011"))]
    assert sorted(found) == [[0, 1], [2, 3], [4, 5, 6], [7]]


def test_two_logs_stay_apart_if_their_flags_stay_true_at_a_goal():
    assert imported(numbered("000111000111", "011011011011")).lengths.tolist() == [3] * 4


def test_a_flag_that_stays_true_at_a_goal_ends_no_numbered_episode():
    assert imported(numbered("0000011111", "0110000111")).lengths.tolist() == [5, 5]


def test_a_flag_on_the_row_before_each_last_is_refused():
    with pytest.raises(dt_cnt.UserError, match="row 2 of terminated ends an episode that has one"):
        imported(numbered("000111", "010010"))


def test_a_time_of_day_cannot_order_a_night_shift():
    day = "episode,time,obs,action,reward\na,21:00,0,0.5,1\nb,09:00,0,0.5,2\na,22:00,0,0.5,3\n"
    assert [episode.rewards.tolist() for episode in imported(saved(day))] == [[1, 3], [2]]
    with pytest.raises(dt_cnt.UserError, match="row 4 of time is earlier in the day"):
        imported(saved(day + "a,00:30,0,0.5,4\n"))


@pytest.mark.parametrize("action", ["1", "0.5"])
def test_a_mask_that_only_says_that_the_episode_goes_on(action):
    with pytest.raises(dt_cnt.UserError, match="mask is no mask"):
        imported(saved(f"obs,action,reward,mask\n0.1,0,1,1\n0.2,{action},1,0\n"))
