"""Estimates from logs, against tasks whose returns have a closed form."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import dt_cnt
from dt_cnt.algos import behaviour, lookback
from dt_cnt.data.episode import Episode
from dt_cnt.data.spaces import Space
from dt_cnt.evaluation.estimation import doubly_robust, estimator, simulator
from dt_cnt.evaluation.estimation.command import _unseen_steps
from dt_cnt.evaluation.estimation.estimator import interval
from dt_cnt.evaluation.estimation.logs import Logs, flat, nested
from examples import greenhouse
from tests.gym import SHORT
from tests.helpers import ROOT

STEPS, NOISE = 10, 0.5
POLICY = f"{__name__}:Linear"


class Linear(dt_cnt.Algorithm):
    """It learns nothing. The logs' actions span -3 to 3."""

    @dataclass
    class Settings:
        gain: float = 0.0
        push: float = 0.0

    def build(self):
        return torch.nn.Linear(1, 1)

    def losses(self, phase, model, batch, hint):
        return {"loss": 0 * model(batch.rewards[..., None])[..., 0]}

    def act(self, model, states):
        return (self.settings.push - self.settings.gain * states[..., :1]) / 3


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(simulator, "MAX_UPDATES", 500)
    monkeypatch.setattr(simulator, "WIDTH", 32)
    monkeypatch.setattr(simulator, "LAYERS", 3)
    monkeypatch.setattr(simulator, "BATCH", 192)
    monkeypatch.setattr(simulator, "MIN_NOISE_UPDATES", 150)
    monkeypatch.setattr(behaviour, "UPDATES", 150)
    monkeypatch.setattr(doubly_robust, "VALUE_UPDATES", 50)
    monkeypatch.setattr(lookback, "ROUNDS", 0)
    monkeypatch.setattr(estimator, "EPISODES", (20, 100))


@pytest.fixture
def _history(_short, monkeypatch):
    monkeypatch.setattr(lookback, "ROUNDS", 1)
    monkeypatch.setattr(lookback, "UPDATES", 80)
    monkeypatch.setattr(lookback, "LARGER", 1)


def write_walks(bonus=0.0, episodes=400):
    """x' = x + a + noise, at a cost of x squared. The sign of an episode's bonus is hidden."""
    rng, found = np.random.default_rng(0), []
    for _ in range(episodes):
        seen, actions = [rng.normal()], []
        for _ in range(STEPS):
            actions.append(np.clip(-0.6 * seen[-1] + rng.normal(), -3, 3))
            seen.append(seen[-1] + actions[-1] + rng.normal(0, NOISE))
        rewards = bonus * rng.choice([-1, 1]) - np.square(seen[:-1])
        found.append((np.array(seen), np.array(actions), rewards, False))
    return dt_cnt.write_store("x.h5", found)


def linear(out, gain=0.0, push=0.0, **chosen):
    settings = {"algorithm.gain": gain, "algorithm.push": push, "steps": 1, "data.holdout": 0.1}
    return dt_cnt.train_gym({"data": "x.h5", "policy": POLICY, "out": out} | settings | chosen)


def exact(gain):
    variances = [1.0]
    for _ in range(STEPS - 1):
        variances.append((1 - gain) ** 2 * variances[-1] + NOISE**2)
    return -sum(variances)


def test_noisy_walks_from_training_to_the_report(cli, monkeypatch):
    monkeypatch.setattr(simulator, "MIN_NOISE_UPDATES", 500)
    store = write_walks()
    [first] = linear("good", 0.9, name="good")["estimates"]
    linear("slack", 0.3, eval_episodes=0, name="slack")
    linear("runaway", push=1.5, eval_episodes=0)
    code, printed, said = cli("estimate", "slack", "runaway", "good", "--policy", POLICY, "--json")
    report = json.loads(printed)
    slack, runaway, good = report["policies"]
    assert (code, "Learning" in said, good["estimate"]) == (0, False, first["estimate"])
    assert report["data_return"] == pytest.approx(store.returns.mean())
    assert (slack["rank"], runaway["rank"], good["rank"]) == (2, None, 1)
    for found, gain in ((good, 0.9), (slack, 0.3)):  # without the noise: -1.0 and -2.0
        assert found["estimate"] == pytest.approx(exact(gain), rel=0.15)
        assert found["low"] < exact(gain) < found["high"]
    assert (runaway["estimate"], runaway["low"], runaway["high"]) == (None, None, None)
    assert "leaves what the logs cover" in runaway["declined"]

    shown = "{estimate:.1f}, estimated ({low:.1f} to {high:.1f})".format(**good)
    assert shown in cli("runs", ".")[1]
    told = cli("report", "good", "slack", "runaway")[1]
    assert "runaway: it has no estimate. The policy leaves" in told
    assert "declined count in no mean, which flatters their arms: 1 of" in told
    page = Path("runs/report/report.md").read_text()
    assert re.search(rf"x\.h5 \(estimated\).*{good['estimate']:.2f}", page)
    assert "{low:.2f} | {high:.2f}".format(**good) in page

    linear("greedy", 0.9, eval_episodes=0, **{"data.holdout": 0})
    [found] = dt_cnt.estimate("greedy", policy=POLICY)["policies"]
    assert "No episode of these logs is known to be new" in found["declined"]


@pytest.mark.usefixtures("_history")
def test_an_effect_that_arrives_later_and_a_sensor_with_gaps():
    """An order costs 1 now, and pays 3 two steps later. No column shows it."""
    rng, episodes = np.random.default_rng(0), []
    for orders in rng.uniform(-3, 3, (300, STEPS)):
        seen = np.where(rng.random((STEPS, 1)) < 0.2, np.nan, rng.normal(size=(STEPS, 1)))
        episodes.append((seen, orders, 3 * np.append([0, 0], orders[:-2]) - orders, True))
    dt_cnt.write_store("x.h5", episodes)
    [found] = linear("run", push=1.0)["estimates"]
    assert found["estimate"] == pytest.approx(3 * (STEPS - 2) - STEPS, abs=1), found  # not -10


class Fixed(Linear):
    """It takes the last choice, or else the one that `table` has for a category."""

    table = None

    def act(self, model, states):
        if self.table is None:
            return torch.arange(3.0).expand(*states.shape[:-1], -1)
        return torch.tensor(self.table, dtype=torch.float32)[states]


def test_a_choice_that_the_logs_avoid_is_noticed_among_irrelevant_columns():
    rng = np.random.default_rng(0)
    seen = np.hstack([rng.random((2000, 1)) < 0.3, rng.normal(size=(2000, 8))])
    actions = rng.integers(3 - seen[:, 0].astype(int))
    dt_cnt.write_store("x.h5", [([x], [a], [a], True) for x, a in zip(seen, actions, strict=True)])
    [found] = linear("run", policy=f"{__name__}:Fixed")["estimates"]
    assert (found["estimate"], "--policy fqi" in found["declined"]) == (None, True)
    assert found["uncovered"] == pytest.approx(0.3, abs=0.05)


def test_noise_that_the_policy_has_fitted_is_no_gain(monkeypatch, capsys):
    """Each shop takes the choice that was luckiest in the episodes that the run trains on."""
    rng = np.random.default_rng(0)
    shops, actions, rewards = (
        rng.integers(60, size=2000),
        rng.integers(3, size=2000),
        rng.normal(size=2000),
    )
    store = dt_cnt.write_store(
        "x.h5", [([s], [a], [r], True) for s, a, r in zip(shops, actions, rewards, strict=True)]
    )
    trained, totals = ~Logs(store, None).held_out, np.zeros((60, 3))
    np.add.at(totals, (shops[trained], actions[trained]), rewards[trained])
    monkeypatch.setattr(Fixed, "table", totals)
    assert rewards[trained & (totals.argmax(1)[shops] == actions)].mean() > 0.2
    [found] = linear("run", policy=f"{__name__}:Fixed")["estimates"]
    assert found["low"] < 0 < found["high"] < 0.4
    assert "No policy here is detectably better" in capsys.readouterr().out


@pytest.mark.parametrize("rewards_recur", [False, True])
def test_the_episodes_that_a_run_trained_on_are_not_held_out_in_longer_logs(rewards_recur):
    rng = np.random.default_rng(0)
    rewards = rng.integers(2, size=300) if rewards_recur else rng.normal(size=300)
    episodes = [([int(rng.integers(3))], [int(rng.integers(3))], [r], True) for r in rewards]
    dt_cnt.write_store("x.h5", episodes[:200])
    dt_cnt.train_gym(SHORT | {"data": "x.h5", "eval_episodes": 0, "out": "run"})
    saved = json.loads(Path("run/config.json").read_text())
    appended = _unseen_steps(saved, dt_cnt.write_store("appended.h5", episodes))
    assert appended.tolist() == [False] * 200 + [True] * 100
    assert _unseen_steps(saved, dt_cnt.write_store("later.h5", episodes[200:])).all()
    if not rewards_recur:
        backwards = _unseen_steps(saved, dt_cnt.write_store("backwards.h5", episodes[::-1]))
        assert backwards.tolist() == [True] * 100 + [False] * 200


def test_two_estimates_that_disagree_give_no_number():
    """These simulators are denied the history that the rewards depend on. Only a check that weighs
    several steps at once can see it: 1 is paid for repeating the last action."""
    rng, episodes = np.random.default_rng(0), []
    for actions in rng.integers(3, size=(2500, 2)):
        episodes.append(([[0.0], [1.0]], actions, [0, 1.0 * (actions[0] == actions[1])], True))
    dt_cnt.write_store("x.h5", episodes)
    [found] = linear("run", policy=f"{__name__}:Fixed")["estimates"]
    assert "Two estimates disagree" in found["declined"]
    assert (found["simulated"], found["doubly_robust"]) == pytest.approx((1 / 3, 1), abs=0.15)


def test_the_corrections_interval_holds_the_mean_under_the_policy():
    """The logs take action 1 a quarter of the time. The policy always does, and errs by 2 there."""
    rng, held = np.random.default_rng(0), []
    for taken in rng.random((300, 400)) < 0.25:
        errors = 2 * taken + rng.normal(size=400)
        found = doubly_robust.correction(errors, 4.0 * taken, np.zeros(400, int), 1)
        held.append(abs(found.value - 2) < found.half_width)
    assert 0.91 < np.mean(held) < 0.99


def test_logged_propensities_weight_the_correction(monkeypatch):
    """Action 2 pays 1 to a hidden half of the visitors, so it is worth 0.5. They got it with
    probability 0.8 and the others with 0.2, so it averages 0.8 in the logs."""
    monkeypatch.setattr(estimator, "MAX_DISAGREEMENT", 1)
    monkeypatch.setattr(simulator, "MAX_UPDATES", 60)
    monkeypatch.setattr(simulator, "MIN_NOISE_UPDATES", 1)  # one-step episodes use no draw
    monkeypatch.setattr(behaviour, "UPDATES", 10)
    rng, episodes = np.random.default_rng(0), []
    for keen in rng.random(4000) < 0.5:
        chances = [0.1, 0.1, 0.8] if keen else [0.4, 0.4, 0.2]
        a = rng.choice(3, p=chances)
        episodes.append(Episode([[0.5]], [a], [keen * (a == 2)], propensities=[chances[a]]))
    dt_cnt.write_store("x.h5", episodes)
    [found] = linear("run", policy=f"{__name__}:Fixed")["estimates"]
    assert (found["simulated"], found["doubly_robust"]) == pytest.approx((0.8, 0.5), abs=0.1)
    assert found["low"] < 0.5 < found["high"]


def test_logs_that_hide_what_matters_give_no_number():
    write_walks(bonus=3.0)
    [found] = linear("run")["estimates"]
    assert found["estimate"] is None
    assert "simulator fails on held-out episodes" in found["declined"]


def test_ends_and_categories_are_drawn_at_their_rates():
    """A step pays 1 while the machine is on. It breaks at a rate of 0.2, and all ends at 0.1."""
    rng, rows = np.random.default_rng(0), ["episode,state,action,reward,terminated"]
    for episode in range(600):
        on, over = True, False
        while not over:
            over = rng.random() < 0.1
            rows.append(f"{episode},{'on' if on else 'off'},go,{int(on)},{over}")
            on = on and rng.random() > 0.2
    Path("log.csv").write_text("\n".join(rows))
    [found] = dt_cnt.train_gym(SHORT | {"data": "log.csv", "policy": "bc"})["estimates"]
    assert found["estimate"] == pytest.approx(1 / (1 - 0.9 * 0.8), rel=0.2)


@pytest.mark.usefixtures("_history")
def test_a_reward_that_comes_only_when_the_time_is_up():
    """Episodes start at 3, and pay for where they end. No state shows the time."""
    rng, episodes = np.random.default_rng(0), []
    for drift in rng.choice([0.0, 0.1], 400, p=[0.5, 0.5]):
        seen, actions = [3.0], []
        for _ in range(STEPS):
            actions.append(np.clip(-drift * seen[-1] + 0.2 * rng.normal(), -3, 3))
            seen.append(seen[-1] + actions[-1])
        rewards = np.append(np.zeros(STEPS - 1), -seen[-1])
        episodes.append((np.array(seen), np.array(actions), rewards))
    dt_cnt.write_store("x.h5", episodes)
    [found] = linear("run")["estimates"]
    policy = dt_cnt.load_policy("run", policy=Linear)
    [push] = policy.reset() or policy.act([3.0])  # the same at every step
    assert found["estimate"] == pytest.approx(-3 - STEPS * push, abs=0.2)


class Eager(Linear):
    def act(self, model, states):
        return torch.tensor([0.0, 1.0]).expand_as(states["action_mask"])


def write_offers(path, rate):
    """At that rate a step allows action 1, which pays 1."""
    rng, rows = np.random.default_rng(0), ["episode,dial,mask_0,mask_1,action,reward"]
    for step, offered in enumerate(rng.random(2000) < rate):
        taken = int(offered and rng.random() < 0.5)
        rows.append(f"{step // STEPS},0.5,1,{int(offered)},{taken},{taken}")
    Path(path).write_text("\n".join(rows))


def test_on_other_logs_it_keeps_to_their_masks():
    write_offers("old.csv", 0.9)
    write_offers("new.csv", 0.3)
    chosen = {"data": "old.csv", "columns": {"observation": "dial"}, "steps": 1, "out": "run"}
    dt_cnt.train_gym(chosen | {"policy": f"{__name__}:Eager", "eval_episodes": 0})
    report = dt_cnt.estimate("run", data="new.csv", columns=chosen["columns"], policy=Eager)
    assert report["data_return"] == pytest.approx(0.15 * STEPS, rel=0.15)
    assert report["policies"][0]["estimate"] == pytest.approx(0.3 * STEPS, rel=0.15)


@pytest.mark.parametrize(("shortest", "longest"), [(20, 20), (10, 30)])
def test_episodes_that_end_because_they_have_lasted(shortest, longest):
    rng = np.random.default_rng(0)
    lengths = rng.integers(shortest, longest + 1, 150)
    episodes = [(np.zeros(n + 1), rng.uniform(-3, 3, n), np.ones(n), True) for n in lengths]
    dt_cnt.write_store("x.h5", episodes)
    [found] = linear("run")["estimates"]
    assert found["estimate"] == pytest.approx(lengths.mean(), rel=0.08)  # a steady rate gives 15


def test_rows_and_back():
    parts = {"b": Space(kind="discrete", n=3, start=5), "a": Space(kind="vector", shape=(2, 1))}
    space, steps = Space(kind="dict", parts=parts), {"a": np.array([[[1.5], [2.5]]]), "b": [6]}
    rows = flat(space, steps)
    assert rows.tolist() == [[1.5, 2.5, 0, 1, 0]]
    np.testing.assert_equal(nested(space, rows), steps)


def spinning(wall, episodes=60):
    """A wheel's angle and its speed, which is logged up to 1. With a wall it goes no faster."""
    rng, found, speeds = np.random.default_rng(0), [], []
    for _ in range(episodes):
        pushes, seen = rng.uniform(-3, 3, 40), [(0.0, 0.0)]
        for push in pushes:
            angle, speed = seen[-1]
            faster = np.clip(0.9 * speed + 0.3 * push, -wall, wall)
            seen.append((angle + (speed + faster) / 2, faster))
        speeds.append(np.array(seen)[:, 1])
        logged = np.array(seen).clip([-np.inf, -1], [np.inf, 1])
        found.append((logged, pushes, np.zeros(40), False))
    return Logs(dt_cnt.write_store("x.h5", found), None), np.array(speeds)


def test_a_saturated_sensor_is_restored_but_the_policy_sees_it_clipped():
    logs, speeds = spinning(wall=np.inf)
    assert speeds.max() > 3
    np.testing.assert_allclose(logs.all.states[:, 1], speeds[:, :-1].ravel(), atol=1e-3)
    changes = np.diff(speeds)
    changes[np.abs(speeds[:, -1]) >= 1, -1] = np.nan  # no later step tells of the last speed
    np.testing.assert_allclose(logs.all.changes[:, 1], changes.ravel(), atol=1e-3)
    np.testing.assert_array_equal(logs.sensor_limits(logs.all.states), logs.logged.states)


def test_a_real_bound_of_the_task_is_kept():
    logs, _ = spinning(wall=1)
    np.testing.assert_equal(logs.all, logs.logged)
    assert logs.valid_states(np.array([[0.0, 2.0]])).tolist() == [[0, 1]]


def test_one_long_episode_is_split_into_segments():
    steps = np.arange(1050.0)
    store = dt_cnt.write_store("x.h5", [(steps, np.sin(steps), steps, False)])
    logs = Logs(store, 100)
    assert logs.starts.ravel().tolist() == list(range(0, 1000, 100))
    assert logs.mean_return == steps[:1000].sum() / 10
    with pytest.raises(dt_cnt.UserError, match="needs 10 episodes"):
        Logs(store, None)


def test_the_interval_holds_a_task_that_is_like_the_ensembles_models():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(2000, 5, 1)) + 3 * rng.normal(size=(2000, 5, 20))
    held = [low < rng.normal() < high for _, low, high in map(interval, draws)]
    assert 0.88 < np.mean(held) < 0.98


def test_what_cannot_be_estimated_is_refused(refused, trained):
    assert "images" in refused("estimate", trained)
    write_walks(episodes=20)
    assert "estimates" not in dt_cnt.train_gym(SHORT | {"data": "x.h5", "out": "few"})
    assert "have 200 steps, and it needs 1,000" in refused("estimate", "few")
    shutil.copy("few/model.safetensors", "alone.safetensors")
    assert "Name them with --data" in refused("estimate", "alone.safetensors")


@pytest.mark.long
def test_the_page_goes_from_a_csv_to_a_policy_that_beats_the_logs(cli):
    page = (ROOT / "docs/logs.md").read_text().replace("\\\n", "")
    block = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    scores, printed = {}, {}
    for program, command, *rest in (shlex.split(x, comments=True) for x in block.splitlines()):
        if program == "dt-cnt":
            shorter = ["--steps=150"] if command == "train-gym" else []
            code, printed[command], _ = cli(command, *rest, *shorter)
            assert code == 0
        elif rest[0] == "log":
            greenhouse.log(rest[1], days=300)
        else:
            scores[rest[1]] = greenhouse.score(rest[1], days=20)
    [(chosen, score)], lines = scores.items(), printed["estimate"].splitlines()
    logged = float(re.search(r"earn (\S+)", printed["estimate"])[1])
    assert Path(chosen, "model.onnx").exists()
    assert score > 0.6 * logged
    assert lines[-1].endswith("runs/copy")
