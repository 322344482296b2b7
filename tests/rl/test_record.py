"""Recording an agent's play, joining Atari stores, and collecting data for a game that has none."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import dt_cnt
from dt_cnt.data.atari.games import NUM_ACTIONS
from dt_cnt.envs.atari import datasets
from dt_cnt.envs.atari.published import RANDOM_AND_HUMAN
from dt_cnt.training.collector import run as collector
from dt_cnt.training.collector.settings import PRESETS
from tests.helpers import TINY, as_flags, assert_same_episodes, make_episodes


def trained_on(run):
    return dt_cnt.open_store(json.loads(Path(run, "config.json").read_text())["data"]["store"])


def test_recorded_games_repeat_in_the_emulator_and_an_agent_learns_on(trained, store_path, cli):
    flags = "--seeds=2", "--max-steps=40", "--num-envs=1", "--json", "--record=own.h5"
    report = json.loads(cli("eval-rollout", trained, *flags)[1])
    assert report["seeds"] == [1_000_000, 1_000_001]
    own, env = dt_cnt.open_store("own.h5"), dt_cnt.make_env(trained)
    assert (own.returns.tolist(), own.terminated.any()) == (report["targets"][0]["returns"], False)
    for seed, episode in zip(report["seeds"], own, strict=True):
        frames = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in episode.actions)]
        np.testing.assert_array_equal([*episode.frames, episode.final], frames)

    data = "--data", store_path, "own.h5", "--init-from", trained, "--cnt", "--out=run"
    assert cli("train-atari", *as_flags(TINY), *data)[0] == 0
    assert_same_episodes(trained_on("run"), [*dt_cnt.open_store(store_path), *own])


def test_a_recording_overwrites_nothing(trained, refused):
    Path("own.h5").write_text("mine")
    assert "exists already" in refused("eval-rollout", trained, "--record=own.h5")
    assert Path("own.h5").read_text() == "mine"


def test_a_controllers_episodes_are_recorded_with_continuous_actions():
    class Push:
        def reset(self, target_return, seed):
            self.action = np.zeros(1, np.float32)

        def act(self, observation, reward):
            self.action[0] = observation[0]  # the same array each time
            return self.action

    dt_cnt.evaluate(Push(), env="Pendulum-v1", seeds=1, first_seed=3, max_steps=9, record="a.h5")
    [episode], env = dt_cnt.open_store("a.h5"), gymnasium.make("Pendulum-v1")
    np.testing.assert_array_equal(episode.observations[0], env.reset(seed=3)[0])
    np.testing.assert_array_equal(episode.actions[:, 0], episode.observations[:, 0])
    assert episode.rewards.tolist() == [env.step(action)[1] for action in episode.actions]


def test_raw_rewards_are_clipped_when_they_join_clipped_ones():
    one, other = make_episodes([9, 8], seed=1), make_episodes([7], seed=2)
    dt_cnt.write_store("a.h5", one, game="Breakout", rewards_clipped=True)
    raw = [replace(episode, rewards=7 * episode.rewards) for episode in other]
    dt_cnt.write_store("b.h5", raw, game="Breakout", rewards_clipped=False)
    dt_cnt.train_atari(TINY | {"data": ["a.h5", "b.h5"], "out": "run"})
    assert_same_episodes(trained_on("run"), one + other)


@pytest.mark.parametrize(
    ("second", "seed", "cause"),
    [({"game": "Pong"}, 2, "Pong"), ({"sticky": 0}, 2, "sticky"), ({}, 1, "the same episodes")],
)
def test_stores_that_do_not_belong_together_are_refused(second, seed, cause, refused):
    dt_cnt.write_store("a.h5", make_episodes([9], 1), game="Breakout")
    dt_cnt.write_store("b.h5", make_episodes([9], seed), **{"game": "Breakout"} | second)
    assert cause in refused("train-atari", *as_flags(TINY), "--data", "a.h5", "b.h5")


@pytest.mark.parametrize("sources", [("builtin", "a.h5"), ("a.h5", "builtin")])
def test_the_size_of_the_builtin_data_cuts_no_other_source(sources, monkeypatch):
    monkeypatch.setitem(datasets.BUILTIN_TRANSITIONS, "quick", 10)
    dt_cnt.write_store("a.h5", make_episodes([30, 31, 32]), game="Breakout")
    dt_cnt.train_atari(TINY | {"game": "Breakout", "data": sources, "out": "run"})
    builtin = dt_cnt.open_store("data/Breakout-scripted-v2-10-seed0.h5")
    assert sorted(trained_on("run").lengths) == sorted([30, 31, 32, *builtin.lengths])


@pytest.mark.parametrize("encoder", ["objects", "convolutions"])
def test_starting_from_another_game_takes_the_new_background_however_alike(encoder):
    def background(game, grey, **start):
        episodes = [replace(one, frames=one.frames * 0 + grey) for one in make_episodes([9, 9])]
        dt_cnt.write_store(f"{grey}.h5", episodes, game=game)
        frames = {"model.frames": "standardised", "encoder": encoder}
        dt_cnt.train_atari(TINY | frames | start | {"data": f"{grey}.h5", "out": str(grey)})
        weights = dt_cnt.load_policy(str(grey)).model.state_dict()
        return weights["encoder.finder.median" if encoder == "objects" else "encoder.mean_frame"]

    first = background("Breakout", 50)
    assert background("Breakout", 52, init_from="50").equal(first)
    np.testing.assert_allclose(background("SpaceInvaders", 51, init_from="50"), first + 1)


def test_a_game_without_data_collects_some_once(monkeypatch, cli, refused):
    small = {"num_envs": 1, "warmup": 300, "update_period": 100, "batch_size": 4, "capacity": 500}
    monkeypatch.setitem(PRESETS, "quick", PRESETS["quick"] | small)
    monkeypatch.setattr(collector, "DEFAULT_STEPS", 500)
    command = "train-atari", "--game=Asterix", *as_flags(TINY), "--encoder=objects"
    assert "does not exist" in refused(*command, "--data=data/Asterix-collected.h5")
    assert cli(*command, "--dry-run")[0] == 0
    assert not Path("data").exists()
    code, out, _ = cli(*command)
    assert (code, "a DQN will collect some first" in out) == (0, True)
    [run] = Path("runs").iterdir()
    assert (trained_on(run).source, trained_on(run).rewards_clipped) == ("collected", True)
    assert "has finished already" in cli(*command)[1]
    played = dt_cnt.evaluate("data/Asterix-collected-replay", seeds=1, max_steps=5)
    [row] = played["targets"]
    assert (played["policy"], row["steps"]) == ("dqn", [5])
    assert row["human_normalised"] == pytest.approx((row["mean"] - 210) / 82.933)


def test_human_scores_cover_57_games_by_our_names():
    assert len(RANDOM_AND_HUMAN.keys() & NUM_ACTIONS.keys()) == 57
