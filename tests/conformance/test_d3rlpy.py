"""Our losses, gradients and readers against d3rlpy's. `make conformance` installs it."""

import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from numpy.testing import assert_equal
from torch.testing import assert_close

import dt_cnt
from dt_cnt.algos.iql import LOG_STD_RANGE
from dt_cnt.models.critics import Critics
from dt_cnt.models.encoders import FrameEncoder
from tests.gym import TRAIN, contents, flat, play, trained_on
from tests.helpers import ROOT
from tests.tasks import atari_task, gym_task

PEER = ROOT / ".venv-d3rlpy/bin/python"
# Their name for each of our networks.
NAMES = {
    "cql": {"q_funcs": "online", "targ_q_funcs": "target"},
    "iql": {
        "policy": "policy",
        "q_funcs": "critics",
        "targ_q_funcs": "target_critics",
        "value_func": "value",
    },
    "td3bc": {
        "policy": "actor",
        "targ_policy": "target_actor",
        "q_funcs": "critics",
        "targ_q_funcs": "target_critics",
    },
}


def as_theirs(module, read):
    """Return `read` of each weight, in d3rlpy's order and layout."""
    if isinstance(module, Critics):  # each one's first layer reads the state and the action joined
        found = []
        for i, encoder in enumerate(module.encoders):
            weight, bias = as_theirs(encoder, read)
            found += [torch.cat([weight, read(module.action_weight)[i].T], 1), bias]
            found += [x[i].T if x.shape[1] > 1 else x[i, 0] for x in as_theirs(module.layers, read)]
        return found
    found = [read(weight) for weight in module.parameters(recurse=False)]
    found += [x for child in module.children() for x in as_theirs(child, read)]
    if isinstance(module, FrameEncoder):  # it flattens channels first
        found[6] = found[6].view(16, 7, 7, 4).permute(0, 3, 1, 2).flatten(1)
    return found


def compare(task, batch, trained, standardised, **more):
    policy, model = task.settings.model.policy, task.model
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    ours = {name: getattr(model, own) for name, own in NAMES[policy].items()}
    weights = {name: as_theirs(net, torch.detach) for name, net in ours.items()}
    if policy == "iql":  # its spread is a sigmoid of the weight, where the paper's code clips
        share = (model.policy.log_spread.detach() - LOG_STD_RANGE[0]) / np.ptp(LOG_STD_RANGE)
        weights["policy"][0] = share.logit()[None]
    assert batch.mask.all()
    assert 0 < (batch.discounts == 0).sum() < len(batch.mask)
    case = {name: standardised(getattr(batch, name))[:, 0] for name in ("states", "next_states")}
    case |= {"actions": batch.actions.flatten(1), "rewards": batch.rewards}
    case |= {"over": batch.discounts == 0, "size": task.spec.num_actions, "policy": policy}
    torch.save(case | {"weights": weights, "trained": trained} | more, "case.pt")
    script = Path(__file__).with_name("d3rlpy_losses.py")
    subprocess.run([PEER, "-P", script, "case.pt", "found.pt"], check=True)
    for phase, (their_loss, their_gradients) in torch.load("found.pt").items():
        model.zero_grad()
        torch.manual_seed(0)
        losses = task.algorithm.losses(phase, model, batch, None)
        if policy == "iql":  # which has one phase for both
            losses = {
                name: x for name, x in losses.items() if (name == "actor") == (phase == "actor")
            }
        loss = sum(losses.values()).mean()
        loss.backward()
        gradients = [g for name in trained[phase] for g in as_theirs(ours[name], lambda w: w.grad)]
        if (policy, phase) == ("iql", "actor"):
            gradients[0] = (gradients[0] * np.ptp(LOG_STD_RANGE) * share * (1 - share))[None]
        assert_close(loss, their_loss, rtol=1e-5, atol=0)
        assert_close(gradients, their_gradients, rtol=1e-3, atol=1e-5 * loss.abs().item())


@pytest.mark.parametrize("quantiles", [1, 200])
def test_cql(quantiles, store_path):
    chosen = {"policy": "cql", "model.layers": 1, "model.frames": "scaled", "cql.alpha": 4}
    chosen |= {"data.holdout": 0, "cql.quantiles": quantiles, "model.context": 1}
    task = atari_task(dt_cnt.open_store(store_path), chosen)
    batch = task.windows.gather([0, 7, 29, 31, 40, 48, 60, 123])
    compare(task, batch, {"model": ["q_funcs"]}, lambda x: x / 255, quantiles=quantiles)


@pytest.mark.parametrize("policy", ["iql", "td3bc"])
def test_an_actor_and_its_critics(policy):
    rng = np.random.default_rng(0)
    episodes = [(*(rng.normal(size=s) for s in ((n, 5), (n, 3), n)), True) for n in (9, 4, 19)]
    chosen = {"policy": policy, "model.width": 16, "data.holdout": 0}
    chosen |= {"iql.reward_scale": 1} if policy == "iql" else {}
    task = gym_task(dt_cnt.write_store("x.h5", episodes), chosen)
    batch = task.loader.batch(task.windows, task.windows.fields(torch.arange(32)))
    critic = ["q_funcs", "value_func"] if policy == "iql" else ["q_funcs"]
    standardise = task.model.critics.encoders[0].standardise
    compare(task, batch, {"critic": critic, "actor": ["policy"]}, standardise)


def test_its_own_dumps_come_back_value_for_value(cli):
    played = {name: list(play(gymnasium.make(name))) for name in ("CartPole-v1", "Pendulum-v1")}
    for name, episodes in played.items():
        np.savez(name, **flat(episodes))
    script = (
        "import sys, d3rlpy, numpy\n"
        "for name in sys.argv[1:]:\n"
        "    d3rlpy.dataset.MDPDataset(**numpy.load(name + '.npz')).dump(name + '.h5')"
    )
    subprocess.run([PEER, "-P", "-c", script, *played], check=True, capture_output=True)
    for name, episodes in played.items():
        assert cli(*TRAIN, f"--data={name}.h5", "--eval-episodes=0", f"--out={name}")[0] == 0
        assert_equal(contents(trained_on(name)), episodes)
