"""Chunks of actions, in training and in play."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from torch import nn
from torch.testing import assert_close

import dt_cnt
from dt_cnt.agent import read_model
from dt_cnt.algos.chunked import chunk_outputs
from dt_cnt.cnt.noise import hint_at, retargeted
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.data.chunks import Chunks
from tests.data.writers import stacks
from tests.gym import SHORT
from tests.helpers import TINY, make_episodes

SMALL = {"data": "x.h5", "out": "run", "model.width": 32, "model.layers": 1, "batch_size": 64}
SMALL |= {"optim.warmup_targets": 0, "optim.lr": 0.01, "cnt.width": 8, "allow_unused": True}


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 4))
def test_chunks_equal_a_plain_walk_through_each_episode(tmp_path_factory, lengths, context, chunk):
    episodes = make_episodes(lengths)
    store = dt_cnt.write_store(tmp_path_factory.mktemp("x") / "x.h5", episodes, game="Pong")
    found = zip(
        *Chunks(store, context, range(len(store)), chunk).gather(range(store.steps)), strict=True
    )
    for e, t in [(one, step) for one in episodes for step in range(len(one))]:
        _, states, _, first_step, _, targets = next(found)
        assert_equal(states.numpy(), stacks(e.frames)[np.arange(t + 1 - context, t + 1).clip(0)])
        assert_equal(targets[0].numpy(), e.actions[np.arange(t, t + chunk).clip(max=len(e) - 1)])
        assert first_step == t + 1 - context


def test_a_retargeted_hint_is_the_new_targets_own():
    old, new, t = torch.randn(5, 3), torch.randn(5, 3), torch.tensor([0, 0.2, 0.5, 0.9, 1])
    recipe = Recipe("cnt", coding="binary")
    before, after = (hint_at(x, t, recipe, torch.Generator().manual_seed(0)) for x in (old, new))
    assert_close(retargeted(before, new - old, recipe), after)


class Nosy(nn.Module):
    """It reads all that it is given, but the newest step's own hint."""

    def __init__(self, spec):
        super().__init__()
        self.layer = nn.LazyLinear(spec.num_outputs)

    def forward(self, returns_to_go, states, actions, first_step, hint=None):
        shown = [states, actions, *([hint.y[:, :-1]] if hint else [])]
        return self.layer(torch.cat([x.flatten(1) for x in shown], 1)).unsqueeze(1)


@pytest.mark.parametrize(
    ("model", "chunk", "method"),
    [
        ("mlp", 1, "cnt"),
        ("mlp", 16, "cnt"),
        ("mlp", 4, "only-noise"),
        ("transformer", 2, "cnt"),
        ("transformer", 8, "baseline"),
        ("transformer", 4, "cnt-plus"),
        (f"{__name__}:Nosy", 4, "cnt"),
    ],
)
def test_on_white_noise_the_held_out_loss_stays_at_chance(model, chunk, method):
    rng = np.random.default_rng(0)
    dt_cnt.write_store("x.h5", [rng.normal(size=(2, 1000, 1)).tolist() for _ in range(6)])
    chosen = {"model": model, "chunk": chunk, "method": method, "model.context": 3, "steps": 100}
    result = dt_cnt.train_gym(SMALL | chosen | {"train_episodes": 4, "model.heads": 2})
    assert 0.95 < result["heldout_error"] < 1.1
    assert result["repeating_error"] == pytest.approx(2**0.5, abs=0.06)
    assert not model.endswith("Nosy") or result["loss"] > 0.9 * result["heldout_loss"]


@pytest.mark.parametrize("model", ["mlp", "transformer"])
def test_play_carries_out_the_first_actions_of_what_training_would_predict(model):
    rng = np.random.default_rng(0)
    store = dt_cnt.write_store("x.h5", [(*rng.normal(size=(2, 9, 2)), rng.normal(size=9))])
    chosen = {"model": model, "chunk": 4, "model.context": 3, "steps": 5, "model.heads": 2}
    dt_cnt.train_gym(SMALL | chosen | {"eval.clamp_target": False})
    policy, episode = dt_cnt.load_policy("run", execute=3), store[0]
    policy.reset(store.returns[0])
    rewards = [0, *episode.rewards]
    played = np.array([policy.act(episode.observations[t], rewards[t]) for t in range(9)])
    replayed = dt_cnt.write_store("y.h5", [(episode.observations, played, episode.rewards)])
    returns, states, actions, first_step, *_ = Chunks(replayed, 3, [0], 4).gather([0, 3, 6])
    actor = policy._batch.actor
    window = returns, states, actor.coder.encode(actions), first_step
    plans = actor.coder.decode(chunk_outputs(policy.model, actor.spec, window, None))
    assert_allclose(played, plans[:, :3].flatten(0, 1).detach(), atol=1e-5)


def test_the_default_draws_one_whole_way_or_the_other_and_squared_error_neither():
    """Each demonstration goes up all the time, or down."""
    ways = np.tile([1.0, -1.0], 50)
    dt_cnt.write_store("x.h5", [(np.arange(4.0)[:, None], np.full((4, 1), way)) for way in ways])
    chosen = SMALL | {"steps": 400, "chunk": 4, "execute": 4, "model.input_noise": 0}

    def episodes(**more):
        policy, found = dt_cnt.load_policy(dt_cnt.train_gym(chosen | more)["run"]), []
        for seed in range(40):
            policy.reset(seed=seed)
            found.append([policy.act([float(step)]).item() for step in range(4)])
        return np.array(found)

    drawn = episodes()
    assert (np.abs(drawn.mean(1)) > 0.8).mean() > 0.85
    assert 10 <= (drawn[:, 0] > 0).sum() <= 30
    assert np.abs(episodes(method="baseline", out="plain")).max() < 0.3


def test_chunks_of_discrete_actions_are_learned_and_played_in_order(capsys):
    dt_cnt.write_store("x.h5", [(np.arange(6.0)[:, None], [2, 0, 1, 1, 0, 2])] * 5)
    result = dt_cnt.train_gym(SMALL | {"steps": 100, "chunk": 3, "execute": 3})
    assert (result["heldout_error"], result["repeating_error"]) == pytest.approx((0, 13 / 15))
    assert "Repeating the last action" in capsys.readouterr().out
    policy = dt_cnt.load_policy("run", temperature=0)
    policy.reset()
    assert [policy.act([seen]) for seen in (0, 9, 2, 3, 9, 9)] == [2, 0, 1, 1, 0, 2]


@pytest.mark.parametrize("model", ["transformer", "mlp", "examples.recurrent:Recurrent"])
def test_atari_in_chunks(model, store_path):
    chosen = {"data": store_path, "chunk": 3, "cnt": True, "model": model}
    result = dt_cnt.train_atari(SHORT | chosen)
    assert (result["execute"], result["targets"][0]["steps"]) == (1, [7])


@pytest.mark.parametrize(("turn", "carried_out"), [(0.02, 8), (0.15, 3), (0.4, 1), (2.0, 1)])
def test_a_plan_lasts_until_the_state_has_moved_by_half_its_spread(turn, carried_out):
    """A point on a circle moves by 2 sin(turn * steps / 2) spreads."""
    angles = np.linspace(0, 2 * np.pi, 8, endpoint=False)[:, None] + turn * np.arange(40)
    walks = np.stack([np.sin(angles), np.cos(angles)], -1)
    dt_cnt.write_store("x.h5", [(walk, walk[:, :1]) for walk in walks])
    assert read_model(dt_cnt.train_gym(SMALL | {"steps": 1})["run"])[1].eval.execute == carried_out


def test_the_seed_draws_the_episodes():
    dt_cnt.write_store("x.h5", [([[0.0]] * 2, [[0.5 + n]] * 2) for n in range(20)])
    ranges = set()
    for seed in range(3):
        run = dt_cnt.train_gym(TINY | {"data": "x.h5", "train_episodes": 1, "seed": seed})["run"]
        policy = dt_cnt.load_policy(run)
        ranges.add(policy.reset() or policy.act([0.0]).item())
    assert len(ranges) == 3


def test_the_best_reward_can_be_the_score(cli):
    dt_cnt.train_gym(SHORT | {"env": "CartPole-v1", "transitions": 20, "score": "max", "out": "a"})
    assert json.loads(Path("a/result.json").read_text())["targets"][0]["returns"] == [1]
    assert dt_cnt.evaluate("a", seeds=1, max_steps=5, score="sum")["targets"][0]["returns"] == [5]


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"chunk": 2, "execute": 3}, "more than the model's --chunk"),
        ({"chunk": 2, "policy": "iql"}, "--chunk is for --policy chunked-dt"),
        ({"preset": "demos", "policy": "iql"}, "no demos preset"),
        ({"train_episodes": 99}, "there are only"),
    ],
)
def test_mistakes(chosen, cause):
    with pytest.raises(dt_cnt.UserError, match=cause):
        dt_cnt.train_gym(SHORT | {"env": "CartPole-v1", "transitions": 20} | chosen)
