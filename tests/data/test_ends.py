"""Where episodes end and why, however a file says so."""

import itertools
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_equal

import dt_cnt
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions
from tests.gym import SHORT, TRAIN, play, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LIMIT = 9
UNPLAYED = SHORT | {"eval_episodes": 0, "out": "run"}


def walk(lengths, seed=0):
    """Columns without flags, and each row's marks. An episode of LIMIT steps ran out of time."""
    rng = np.random.default_rng(seed)
    seen = [rng.normal(size=(n + 1, 2)).astype("f4") for n in lengths]
    columns = {
        "observations": np.concatenate([x[:-1] for x in seen]),
        "actions": rng.integers(2, size=sum(lengths)),
        "rewards": rng.normal(size=sum(lengths)),
    }
    last = np.isin(np.arange(sum(lengths)) + 1, np.cumsum(lengths))
    cut = last & np.repeat(np.equal(lengths, LIMIT), lengths)
    return columns, last & ~cut, cut, np.concatenate([x[1:] for x in seen])


def imported(columns, folder=Path()):
    save(str(folder / "x.npz"), columns)
    return import_path(folder / "x.npz", ReadOptions(), out=folder / "x.h5", overwrite=True)


WAYS = {
    "D4RL": lambda over, cut, later: {"terminals": over, "timeouts": cut},
    "Gymnasium": lambda over, cut, later: {"terminated": over, "truncated": cut},
    "Stable-Baselines3": lambda over, cut, later: {"dones": over | cut, "timeouts": cut},
    "d3rlpy": lambda over, cut, later: {"terminals": over, "episode_terminals": over | cut},
    "d3rlpy, early": lambda over, cut, later: {
        "terminals": over | np.roll(over, -1) & ~cut,
        "episode_terminals": over | cut,
    },
    "qlearning_dataset": lambda over, cut, later: {"terminals": over, "next_observations": later},
    "false timeouts": lambda over, cut, later: {
        "terminals": over,
        "timeouts": cut & False,
        "next_observations": later,
    },
}


@pytest.mark.parametrize("way", WAYS)
@given(st.lists(st.sampled_from([2, 3, 5, 8, LIMIT, LIMIT]), max_size=8))
def test_the_way_of_writing_ends_changes_nothing(way, tmp_path_factory, lengths):
    lengths = [LIMIT, *lengths, 4]
    columns, *marks = walk(lengths)
    store = imported(columns | WAYS[way](*marks), tmp_path_factory.mktemp("ends"))
    assert store.lengths.tolist() == lengths
    assert store.terminated.tolist() == [n != LIMIT for n in lengths]


def test_d3rlpys_cartpole(real_sample):
    path = real_sample.parent / "others/d3rlpy-v1/cartpole_v1.1.0.h5"
    store = import_path(path, ReadOptions(), out=Path("x.h5"))
    assert (len(store), round(store.returns.mean(), 1)) == (1582, 63.1)


def test_terminals_that_stay_true_at_a_goal_end_nothing():
    columns, _, cut, _ = walk([LIMIT] * 20)
    store = imported(columns | {"terminals": np.arange(20 * LIMIT) % LIMIT > 3, "timeouts": cut})
    assert store.lengths.tolist() == [LIMIT] * 20
    assert not store.terminated.any()


def test_tuples_of_a_task_that_only_times_out_are_cut_by_time():
    episodes = [episode[:3] for episode in play(gymnasium.make("Pendulum-v1"), 1)]
    assert not dt_cnt.write_store("x.h5", episodes, env="Pendulum-v1").terminated.any()


@pytest.mark.parametrize(
    ("limit", "terminated"),
    [(500, [True] * 5), (10, [True, True, False, False, False]), (9, [True] + [False] * 4)],
)
def test_the_commonest_length_is_no_time_limit_if_the_environments_is_longer(limit, terminated):
    episodes = [(np.zeros((n, 4), "f4"), [0] * n, [1] * n) for n in (8, 9, 10, 10, 10)]
    env = gymnasium.make("CartPole-v1", max_episode_steps=limit)
    assert dt_cnt.write_store("x.h5", episodes, env=env).terminated.tolist() == terminated


def test_terminals_at_the_commonest_length_stay_terminals_within_the_environments_limit(cli):
    ends = np.isin(np.arange(47) + 1, np.cumsum([8, 9, 10, 10, 10]))
    steps = {"observations": np.zeros((47, 4), "f4"), "actions": np.zeros(47, int)}
    save("x.npz", steps | {"rewards": np.ones(47), "terminals": ends})
    assert cli("prepare-data", "import", "x.npz", "--env=CartPole-v1", "--out=x.h5")[0] == 0
    assert dt_cnt.open_store("x.h5").terminated.tolist() == [True] * 5


def test_a_shuffled_buffer_is_for_critics_alone(cli):
    columns, over, cut, later = walk([LIMIT, 5, 7] * 4)
    order = np.random.default_rng(0).permutation(len(over))
    columns |= {"terminals": over, "timeouts": cut, "next_observations": later}
    save("x.npz", {name: column[order] for name, column in columns.items()})
    code, _, error = cli(*TRAIN, "--data=x.npz", "--eval-episodes=0")
    assert (code, "shuffled" in error) == (2, True)
    assert cli(*TRAIN, "--data=x.npz", "--eval-episodes=0", "--policy=cql")[0] == 0


def test_the_final_observation_survives_minari(cli):
    seen = np.random.default_rng(0).normal(size=(5, 4)).astype("f4")
    dt_cnt.write_store("x.h5", [(seen, [0, 1, 0, 1], [1] * 4)], env=gymnasium.make("CartPole-v1"))
    assert cli("prepare-data", "export", "x.h5", "--to=minari", "--out=minari/a-v0")[0] == 0
    assert_equal(minari.load_dataset("a-v0")[0].observations, seen)
    assert cli("prepare-data", "import", "a-v0", "--out=y.h5")[0] == 0
    assert_equal(dt_cnt.open_store("y.h5")[0].final, seen[-1])


def test_a_critic_learns_the_last_step_before_a_time_limit():
    """Action 1 pays in state 1 alone, which is always an episode's last."""
    pairs = itertools.product([0, 1], repeat=2)
    dt_cnt.write_store("x.h5", [([0, 1], [a, b], [0, b], False) for a, b in pairs] * 4)
    chosen = {"policy": "cql", "cql.alpha": 0, "cql.discount": 0, "steps": 150, "optim.lr": 0.01}
    dt_cnt.train_gym(UNPLAYED | chosen | {"data": "x.h5", "batch_size": 16})
    values = dt_cnt.load_policy("run").model(torch.tensor(1))
    assert values.tolist() == pytest.approx([0, 1], abs=0.05)


@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_a_long_episode_of_minari_is_whole(form):
    steps = 33_000
    over = np.arange(steps) == steps - 1
    seen, actions = np.zeros((steps + 1, 4), "f4"), np.zeros(steps, int)
    episode = EpisodeBuffer(0, None, None, seen, actions, np.ones(steps), over, over & False, {})
    minari.create_dataset_from_buffers("a-v0", [episode], "CartPole-v1", data_format=form)
    store = import_path(Path("minari/a-v0"), ReadOptions(), out=Path("x.h5"))
    assert store.lengths.tolist() == [steps]


@pytest.mark.parametrize(
    ("lengths", "target"), [([200, 200, 2], -200), ([400, 400], -200), ([50, 50, 50], -200)]
)
def test_the_default_target_is_one_that_a_whole_episode_of_play_can_reach(lengths, target):
    episodes = [(np.zeros((n, 3)), np.zeros((n, 1)), -np.ones(n), False) for n in lengths]
    dt_cnt.write_store("x.h5", episodes, env=gymnasium.make("Pendulum-v1"))
    dt_cnt.train_gym(UNPLAYED | {"data": "x.h5"})
    assert dt_cnt.load_policy("run").default_target == target


def test_other_byte_orders_and_choices_stored_as_floats_are_read(cli):
    columns, over, cut, _ = walk([LIMIT, 5])
    columns = {name: column.astype(">f8") for name, column in columns.items()}
    save("x.npz", columns | {"terminals": over, "timeouts": cut})
    assert cli(*TRAIN, "--data=x.npz", "--eval-episodes=0", "--policy=cql", "--out=run")[0] == 0
    policy = dt_cnt.load_policy("run")
    assert (policy.reset() or policy.act(np.zeros(2))) in (0, 1)


def test_a_refusal_says_what_the_file_holds(refused):
    np.savez("x.npz", pictures=np.zeros(3), words=np.zeros(3))
    assert "pictures (numbers), words (numbers)" in refused(*TRAIN, "--data=x.npz")


def test_a_store_that_is_open_elsewhere_is_read():
    dt_cnt.write_store("x.h5", [([0, 1], [0, 1], [0, 1])])
    with h5py.File("x.h5"):
        assert dt_cnt.open_store("x.h5").returns.tolist() == [1]
