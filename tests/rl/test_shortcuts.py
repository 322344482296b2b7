"""Play with every shortcut on, against the plain model."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import dt_cnt
from dt_cnt.cnt.norms import ConditionalLayerNorm, Modulation
from dt_cnt.nn.fast import attention, linear, play
from dt_cnt.nn.transformer import Block
from dt_cnt.rl.agent import load_agent
from dt_cnt.rl.policy import Histories, play_generator
from dt_cnt.rl.rules import rules_for
from tests.helpers import TINY


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    for name in "MIN_PRODUCTS", "MIN_KEYS", "MIN_HINTS":
        monkeypatch.setattr(play, name, 0)
    monkeypatch.setattr(attention, "MIN_VALUES", 0)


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
@pytest.mark.parametrize("kernel", [False, True])
def test_on_atari(packed, kernel, trained, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SIZE", attention.MAX_SIZE * kernel)
    monkeypatch.setattr(linear, "WORTHWHILE", packed)
    frames = np.random.default_rng(0).integers(256, size=(40, 84, 84), dtype=np.uint8)
    assert_plays_as_the_plain_model(trained, frames)


def test_with_sampling():
    chosen = {"env": "Pendulum-v1", "cnt": True, "steps": 1, "transitions": 400, "eval_episodes": 0}
    seen = np.random.default_rng(0).uniform(-1, 1, (40, 3)).astype(np.float32)
    assert_plays_as_the_plain_model(dt_cnt.train_gym(chosen)["run"], seen, sample_steps=3)


@pytest.mark.parametrize("edit", ["modulation", "norm", "mlp", "attention"])
def test_they_follow_an_edit(edit, trained, monkeypatch):
    usual = Modulation.forward
    if edit == "modulation":
        monkeypatch.setattr(Modulation, "forward", lambda m, e, *terms: usual(m, e.cos(), *terms))
    elif edit == "mlp":
        monkeypatch.setattr(
            Block, "mlp", lambda b, x: b.mlp_out(b.activation(h := b.mlp_in(x)) * h)
        )
    elif edit == "norm":
        monkeypatch.setattr(ConditionalLayerNorm, "_normalise", lambda _, x, *terms: x.tanh())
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


@pytest.mark.parametrize("tokens", [7, 64, 65, 80, 90, 96, 150])
def test_added_keys_get_no_attention(tokens, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SIZE", 0)
    q, k, v = torch.randn(3, 2, 4, tokens, 8, generator=torch.Generator().manual_seed(0))
    scores = (q @ k.mT / 8**0.5).masked_fill(torch.ones(tokens, tokens).triu(1) > 0, -torch.inf)
    assert_close(play.attend(q, k, v, None, 0.0, is_causal=True), scores.softmax(-1) @ v)


@pytest.mark.parametrize("name", ["mlp_norm", "mlp_norm.modulation", "mlp_in"])
def test_they_follow_a_hook_that_comes_in_the_middle_of_a_game(name, trained):
    found = []
    for fast in True, False:
        policy = dt_cnt.load_policy(trained)
        shake(policy.model)
        for module in () if fast else policy.model.modules():
            vars(module).pop("forward", None)
        policy.reset(seed=0)
        for step in range(8):
            if step == 6:
                layer = policy.model.transformer.blocks[0].get_submodule(name)
                layer.register_forward_pre_hook(lambda _, args: (args[0].cos(), *args[1:]))
            policy.act(np.full((84, 84), step, np.uint8))
        found.append(policy.probabilities)
    assert_close(*found, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["mlp_in", "gate"])
def test_a_gated_mlp_plays(name, store_path, monkeypatch):
    usual = Block.__init__

    def build(block, layout, embedding_size):
        usual(block, layout, embedding_size)
        del block.mlp_in
        setattr(block, name, torch.nn.Linear(layout.width, 2 * layout.hidden))

    monkeypatch.setattr(Block, "__init__", build)
    monkeypatch.setattr(Block, "mlp", lambda b, x: b.mlp_out(F.glu(getattr(b, name)(x))))
    run = dt_cnt.train_atari(TINY | {"data": store_path, "cnt": True})["run"]
    assert_plays_as_the_plain_model(run, np.zeros((40, 84, 84), np.uint8))
