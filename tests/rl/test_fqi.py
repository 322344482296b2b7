"""FQI, the default policy for logs: its history features, and problems with known answers."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import dt_cnt
from dt_cnt.agent import read_model
from dt_cnt.algos import behaviour, lookback
from dt_cnt.algos.history import HistoryFeatures, Lookback
from dt_cnt_benchmarks import logs
from dt_cnt_benchmarks.log_problems import PROBLEMS
from examples.play_onnx import TYPES
from tests.gym import SHORT

ALL = Lookback(3, 2, True, True, True, True)
QUICKER = {"steps": 120, "model.width": 24, "eval_episodes": 0}


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(behaviour, "UPDATES", 150)
    monkeypatch.setattr(lookback, "UPDATES", 100)
    monkeypatch.setattr(lookback, "LARGER", 2)


def reading(reads):
    return {f"fqi.{name}": value for name, value in reads._asdict().items()}


def write(name, episodes):
    problem = PROBLEMS[name]
    logs.write_logs(Path("logs.csv"), problem.run_rule(problem.logged, 0, episodes))
    return {"data": "logs.csv"}


def test_the_table_of_features_equals_stepping_through_each_episode():
    torch.manual_seed(0)
    states, actions = torch.randn(12, 2), torch.randn(12, 3)
    times = torch.tensor([0, 1, 2, 3, 4, 5, 0, 0, 1, 2, 3, 4])
    features = HistoryFeatures(ALL, 2, 3)
    table = features.table(states, actions, times, fit=True)
    assert table.shape == (12, ALL.size(2, 3))
    for row, (state, action) in enumerate(zip(states[:, None], actions[:, None], strict=True)):
        past = features.initial(state) if times[row] == 0 else past  # noqa: F821
        assert_close(features(past, state)[0], table[row])
        past = features.advance(past, state, action)
    centred = actions - actions.mean(0)
    assert_close(features.pasts(states, actions, times)["past_actions"][10], centred[[9, 8, 7]])
    assert_close(features.pasts(states, actions, times)["totals"][10, 2:], centred[7:10].sum(0))


@pytest.mark.parametrize("lag", [0, 3])
def test_history_is_read_as_far_back_as_it_helps(lag):
    rng, episodes = np.random.default_rng(0), []
    for actions in rng.integers(2, size=(200, 12)):
        rewards = np.append(np.zeros(lag), actions)[:12] + rng.normal(0, 0.3, 12)
        episodes.append((rng.normal(size=(12, 1)), actions, rewards, False))
    found = lookback.needed(dt_cnt.write_store("x.h5", episodes))
    assert found == Lookback(past_actions=4 if lag else 0)


def test_with_no_flag_it_avoids_what_the_logs_never_did_and_needs_no_target():
    run = dt_cnt.train_gym(write("dosing", 2000) | QUICKER)["run"]
    policy, idle = dt_cnt.load_policy(run), {f"obs_idle{i}": 0.0 for i in range(12)}
    doses = [policy.reset() or policy.act({"obs_age": age} | idle) for age in (30, 55, 78, 88)]
    assert doses == ["high", "high", "low", "low"]


def test_logs_that_choose_at_random_support_every_action():
    torch.manual_seed(0)
    x, actions = torch.randn(2000, 3), torch.eye(2)[torch.randint(2, (2000,))]
    model = behaviour.Behaviour(3, 2, continuous=False)
    model.fit(x, actions, torch.zeros(2000))
    assert (model.log_probs(x) >= model.threshold).all()


def test_it_credits_a_reward_at_the_end_to_the_answers_that_earned_it():
    """The logs get 4 of 12."""
    chosen = write("exam", 300) | QUICKER | reading(Lookback(products=True, time=True))
    assert logs.true_returns(PROBLEMS["exam"], dt_cnt.train_gym(chosen)["run"], 20).mean() > 10


def test_it_gives_up_profit_to_keep_an_episode_going():
    run = dt_cnt.train_gym(write("churn", 300) | QUICKER | reading(Lookback()))["run"]
    policy = dt_cnt.load_policy(run)
    moods = "unhappy", "content"
    assert [policy.reset() or policy.act({"obs_mood": mood}) for mood in moods] == [1, 0]


def test_a_continuous_action_stays_out_of_the_gap_between_two_modes():
    """Rewards rise towards 0 from both sides, but the logs never go within 0.5 of it."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(0.5, 1, 1000) * rng.choice([-1, 1], 1000)
    dt_cnt.write_store("x.h5", [([[0.0]], [[a]], [0.1 * a - abs(a)], True) for a in actions])
    policy = dt_cnt.load_policy(
        dt_cnt.train_gym(QUICKER | {"data": "x.h5", "policy": "fqi"})["run"]
    )
    assert (policy.reset() or policy.act([0.0]))[0] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("name", ["password", "shower"])
def test_the_export_acts_as_the_policy_does(name, cli, monkeypatch):
    monkeypatch.setattr(behaviour, "UPDATES", 10)
    run = dt_cnt.train_gym(write(name, 20) | QUICKER | reading(ALL) | {"steps": 10})["run"]
    assert cli("export-policy", run)[0] == 0
    session, policy = onnxruntime.InferenceSession(f"{run}/model.onnx"), dt_cnt.load_policy(run)
    given = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    policy.reset()
    [episode], taken = PROBLEMS[name].run_rule(PROBLEMS[name].logged, 1, 1), None
    for seen, action in zip(episode.obs, episode.actions, strict=True):
        for key, value in seen.items():
            given[f"observation/{key}"][...] = value
        first, *state = session.run(None, given)
        expected = policy.act(seen, executed=taken)
        assert (first.argmax() if name == "password" else first) == pytest.approx(
            expected, abs=1e-4
        )
        given |= dict(zip((x for x in given if x.startswith("past/")), state, strict=True))
        given["last_action"][...] = taken = action


@pytest.mark.parametrize(
    ("flags", "policy"),
    [
        ({"seed": 1}, "fqi"),
        ({"cnt": False}, "dt"),
        ({"eval_targets": 3}, "dt"),
        ({"policy": "bc"}, "bc"),
    ],
)
def test_a_flag_that_only_the_transformer_has_chooses_it(flags, policy):
    run = dt_cnt.train_gym(write("raffle", 5) | QUICKER | {"steps": 1} | flags)["run"]
    assert read_model(run)[1].model.policy == policy


def test_it_resumes_with_the_history_that_it_started_with(monkeypatch):
    chosen = write("raffle", 40) | QUICKER | {"steps": 2, "out": "run"}
    monkeypatch.setattr(lookback, "needed", lambda store: Lookback(past_actions=2))
    loss = dt_cnt.train_gym(chosen)["loss"]
    Path("run/result.json").unlink()
    monkeypatch.setattr(lookback, "needed", lambda store: Lookback())
    assert dt_cnt.train_gym(chosen)["loss"] == loss
    assert json.loads(Path("run/config.json").read_text())["settings"]["fqi"]["totals"] is None


def test_where_rewards_are_rare_the_transformer_is_asked_for_one():
    """One banner is clicked with a chance of 0.05, and the other with 0.2."""
    rng, rows = np.random.default_rng(0), ["episode,obs,action,reward,terminated"]
    for episode, banner in enumerate(rng.integers(2, size=1000)):
        rows.append(f"{episode},1.5,{banner},{int(rng.random() < (0.05, 0.2)[banner])},1")
    Path("logs.csv").write_text("\n".join(rows))
    run = dt_cnt.train_gym(SHORT | {"data": "logs.csv", "eval_episodes": 0})["run"]
    assert dt_cnt.load_policy(run).default_target == 1


def test_the_transformers_default_target_is_no_luck_and_follows_the_start():
    """A large shop earns 10 more. Saving adds 1, and a ticket 10 with a chance of 0.05."""
    rng, rows = np.random.default_rng(0), ["episode,obs_shop,action,reward,terminated"]
    for episode, (large, ticket) in enumerate(rng.integers(2, size=(2000, 2))):
        reward = 10 * large + (10 * (rng.random() < 0.05) if ticket else 1)
        rows.append(f"{episode},{('small', 'large')[large]},{ticket},{reward},1")
    Path("logs.csv").write_text("\n".join(rows))
    policy = dt_cnt.load_policy(
        dt_cnt.train_gym(SHORT | {"data": "logs.csv", "eval_episodes": 0})["run"]
    )
    for shop, target, expected in ("small", None, 1), ("large", None, 11), ("large", 3, 3):
        policy.reset(target)
        policy.act({"obs_shop": shop})
        assert policy._batch.remaining(0) == pytest.approx(expected, abs=0.2)
