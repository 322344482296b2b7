"""Play with every shortcut on, against the plain model."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dt_cnt
from dt_cnt.cnt.norms import Modulation
from dt_cnt.nn.fast import linear, play
from dt_cnt.nn.transformer import Block
from dt_cnt.rl.agent import load_agent
from dt_cnt.rl.policy import Histories, play_generator
from dt_cnt.rl.rules import rules_for


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    for name in "MIN_PRODUCTS", "MIN_KEYS", "MIN_HINTS":
        monkeypatch.setattr(play, name, 0)


@torch.no_grad()
def shake(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)


def assert_plays_as_the_plain_model(run, observations, **options):
    """It outlasts the table of scales, loses a game, and is trained on the way."""
    agent = load_agent(run, torch.device("cpu"))
    shake(agent.model)
    plain = replace(agent, model=copy.deepcopy(agent.model))
    for module in plain.model.modules():
        vars(module).pop("forward", None)
    rules = rules_for(agent.card, "data", **options)
    fast, slow = (
        Histories(one, rules, [3, 4, 5], list(map(play_generator, range(3))))
        for one in (agent, plain)
    )
    assert fast.actor.model is not agent.model
    assert slow.actor.model is plain.model
    games = 3
    for step in range(36):
        if step == 26:
            games = 2
            for histories in fast, slow:
                histories.keep([0, 2])
        if step == 31:
            for one in agent, plain:
                shake(one.model)
        for histories in fast, slow:
            histories.act(observations[step : step + games], np.zeros(games))
        assert_close(fast.found, slow.found, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("packed", [False, True])
def test_on_atari(packed, trained, monkeypatch):
    monkeypatch.setattr(linear, "WORTHWHILE", packed)
    frames = np.random.default_rng(0).integers(256, size=(40, 84, 84), dtype=np.uint8)
    assert_plays_as_the_plain_model(trained, frames)


def test_with_sampling():
    chosen = {"env": "Pendulum-v1", "cnt": True, "steps": 1, "transitions": 400, "eval_episodes": 0}
    seen = np.random.default_rng(0).uniform(-1, 1, (40, 3)).astype(np.float32)
    assert_plays_as_the_plain_model(dt_cnt.train_gym(chosen)["run"], seen, sample_steps=3)


@pytest.mark.parametrize("edit", ["modulation", "attention"])
def test_they_follow_an_edit(edit, trained, monkeypatch):
    usual = Modulation.forward
    if edit == "modulation":
        monkeypatch.setattr(Modulation, "forward", lambda m, e, *terms: usual(m, e.cos(), *terms))
    else:
        monkeypatch.setattr(Block, "attend", staticmethod(lambda q, *_, **__: q.cos()))
    frames = np.random.default_rng(0).integers(256, size=(40, 84, 84), dtype=np.uint8)
    assert_plays_as_the_plain_model(trained, frames)


def test_a_policy_that_was_loaded_in_inference_mode_plays(trained):
    found = []
    for mode in True, False:
        with torch.inference_mode(mode):
            policy = dt_cnt.load_policy(trained)
            policy.reset(seed=0)
            policy.act(np.zeros((84, 84), np.uint8))
        found.append(policy.probabilities)
    assert_close(*found)
