"""--critic: its batches against a plain walk, and small tasks whose best play is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dt_cnt
from dt_cnt.agent import read_model
from dt_cnt.algos.actor_critic import CriticSettings, defaults_from_data
from dt_cnt.data.chunk_transitions import ChunkTransitions
from tests.gym import SHORT

SMALL = {"data": "x.h5", "critic": True, "model.width": 32, "batch_size": 64, "optim.lr": 5e-3}
SMALL |= {"critic.ramp": 50, "critic.discount": 0.8, "critic.target_rate": 0.2, "data.holdout": 0}


@given(
    st.lists(st.tuples(st.integers(1, 5), st.sampled_from(["over", "cut", "goes on"])), min_size=1),
    st.integers(1, 4),
)
def test_a_chunk_crosses_a_timeout_only_where_the_walk_goes_on(tmp_path_factory, kinds, chunk):
    episodes, walks, place = [], [[]], 0
    for length, end in kinds:  # a state's reward is the state
        seen = place + np.arange(length + 1.0)
        episodes.append((seen[:, None], np.zeros((length, 1)), seen[:-1], end == "over"))
        walks[-1] += [(x, end == "over") for x in seen[:-1]]
        walks += [] if end == "goes on" else [[]]
        place = seen[-1] + (0 if end == "goes on" else 100)
    store = dt_cnt.write_store(tmp_path_factory.mktemp("x") / "x.h5", episodes)
    batch = ChunkTransitions(store, 1, range(len(store)), chunk, 0.5, False).gather(
        range(store.steps)
    )
    expected = []
    for walk in walks:
        for step in range(len(walk)):
            ahead = [x for x, _ in walk[step : step + chunk]]
            over = walk[-1][1] and step + chunk >= len(walk)
            earned = sum(x * 0.5**i for i, x in enumerate(ahead))
            expected.append((earned, 0 if over else 0.5 ** len(ahead), ahead[-1] + 1))
    found = batch.rewards, batch.discounts, batch.later.states[:, 0]
    assert_allclose(np.hstack(found), expected)


@pytest.mark.parametrize(("jump", "last_reward"), [(0, 1.5), (50, 1)])
def test_without_final_observations_the_size_of_the_steps_tells(jump, last_reward):
    seen = (np.arange(90.0).reshape(30, 3) + jump * np.arange(30)[:, None])[..., None]
    store = dt_cnt.write_store("x.h5", [(x, np.zeros((3, 1)), np.ones(3), False) for x in seen])
    assert ChunkTransitions(store, 1, range(30), 2, 0.5, False).gather([2]).rewards == last_reward


def corridor(continuous, scale=1.0):
    """A random walk on a line, which pays at its right end."""
    rng, episodes = np.random.default_rng(0), []
    for start in rng.uniform(0, 4, 60):
        actions = rng.uniform(-1, 1, 10) if continuous else rng.integers(2, size=10)
        seen = [start]
        for action in actions:
            seen.append(np.clip(seen[-1] + (action if continuous else action - 0.5), 0, 4))
        episodes.append((np.array(seen), actions, scale * (np.array(seen[1:]) > 3.5), False))
    dt_cnt.write_store("x.h5", episodes, overwrite=True)


def first_actions(**chosen):
    policy = dt_cnt.load_policy(dt_cnt.train_gym(SMALL | chosen)["run"])
    return np.ravel([policy.reset(seed=0) or policy.act([x]) for x in (1.5, 2.0, 2.5, 3.0)])


@pytest.mark.parametrize(("continuous", "cnt"), [(True, True), (True, False), (False, True)])
def test_from_random_play_it_learns_to_head_for_the_reward(continuous, cnt):
    corridor(continuous)
    assert first_actions(steps=300, cnt=cnt).min() > 0.5


def test_scaling_the_rewards_changes_nothing():
    found = []
    for scale in (1.0, 1024.0):
        corridor(True, scale)
        found.append(first_actions(steps=20, out=f"run{scale}"))
    assert_allclose(*found, atol=1e-5)


def test_values_that_the_rewards_do_not_allow_stop_the_run(monkeypatch):
    monkeypatch.setattr("dt_cnt.algos.actor_critic.CHECK_EVERY", 2)
    corridor(True)
    with pytest.raises(dt_cnt.DivergedError, match="rewards allow only 0 to 5"):
        first_actions(steps=2, **{"optim.lr": 50})


@pytest.mark.parametrize("model", ["mlp", "transformer"])
def test_on_atari(model, store_path):
    result = dt_cnt.train_atari(SHORT | {"data": store_path, "critic": True, "model": model})
    [row] = result["targets"]
    assert (row["target_return"], row["steps"], "critic_loss" in result) == (None, [7], True)


def test_heads_that_do_not_divide_its_transformer_are_refused(store_path):
    with pytest.raises(dt_cnt.UserError, match="must divide"):
        dt_cnt.train_atari({"data": store_path, "critic": True, "model.width": 30})


def test_it_is_for_dt_and_bc():
    with pytest.raises(dt_cnt.UserError, match="not iql"):
        dt_cnt.train_gym({"env": "Pendulum-v1", "critic": True, "policy": "iql"})


def drift(slow, fast):
    """Two values that go round circles, by so many radians a step."""
    phases = np.random.default_rng(0).uniform(0, 7, (40, 1, 2))
    walks = np.sin(phases + np.arange(51)[:, None] * [slow, fast])
    actions = np.linspace(-1, 1, 50)[:, None]
    return dt_cnt.write_store("x.h5", [(x, actions, np.ones(50), False) for x in walks])


@pytest.mark.parametrize(("pace", "chunk", "steps"), [(0.01, 16, 3), (0.09, 5, 3), (0.2, 1, 1)])
def test_the_chunk_lasts_until_the_state_has_moved_by_half_a_std(pace, chunk, steps):
    drift(pace, pace)  # in n steps it moves by 2 sin(n pace / 2) stds
    _, card = read_model(
        dt_cnt.train_gym(SMALL | {"steps": 1, "cnt": True, "eval_episodes": 0})["run"]
    )
    assert (card.model.chunk, card.eval.sample_steps) == (chunk, steps)


def test_a_value_that_moves_slowly_gets_higher_frequencies():
    drift(0.02, 0.06)
    chosen = {"steps": 1, "chunk": 4, "model.fourier": 4000, "eval_episodes": 0}
    weights, _ = read_model(dt_cnt.train_gym(SMALL | chosen)["run"])
    slow, fast = weights["critics.encoders.0.frequencies"].std(1)
    assert slow / fast == pytest.approx(3, rel=0.1)


def test_states_far_from_the_data_are_worth_less():
    corridor(True)
    values = {}
    for weight in (0.0, 0.1):
        chosen = {"steps": 200, "critic.ood_weight": weight, "out": f"run{weight}"}
        critics = dt_cnt.load_policy(dt_cnt.train_gym(SMALL | chosen)["run"]).model.critics
        values[weight] = critics(torch.tensor([[3.9], [7.0]]), torch.ones(2, 1)).mean(0).detach()
    assert values[0.1][0] > 0.7 * values[0.0][0]
    assert values[0.1][1] < 0.3 * values[0.0][1]


def test_single_actions_look_less_far_copy_more_and_are_more_pessimistic():
    actions = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    store = dt_cnt.write_store("x.h5", [(actions, actions, np.ones(1000), False)])
    single, chunked = (defaults_from_data(CriticSettings(), store, None, size) for size in (1, 4))
    assert single["discount"] < chunked["discount"] < 1
    assert single["bc_weight"] > chunked["bc_weight"] > 0
    assert single["q_aggregation"] > chunked["q_aggregation"]
