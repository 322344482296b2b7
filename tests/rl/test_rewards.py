"""Under `quick`, the rewards' unit, their zero and a stray value leave a critic's policy right."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dt_cnt
from dt_cnt.data.rewards import RewardTransform, fit_reward_transform

SMALL = {"steps": 150, "batch_size": 64, "model.width": 32, "optim.lr": 5e-3, "eval_episodes": 0}
SHORTER = {
    "critic": {"critic.ramp": 30},
    "iql": {"iql.target_rate": 0.1},
    "td3bc": {"steps": 250, "optim.lr": 0.01},
}
CUES = np.tile([0.0, 1.0], 300)


def first_actions(policy, episodes, **more):
    dt_cnt.write_store("x.h5", episodes)
    chosen = SMALL | {"data": "x.h5", "policy": policy} | SHORTER.get(policy, {}) | more
    agent = dt_cnt.load_policy(dt_cnt.train_gym(chosen)["run"])
    return np.ravel([agent.reset() or agent.act([cue]) for cue in (0.0, 1.0)])


def with_outlier(rewards):
    return np.where(np.arange(len(rewards)) == rewards.argmax(), 1e4, rewards)


CHANGES = {
    "small": lambda rewards: 1e-4 * rewards,
    "large, offset, outlier": lambda rewards: 1e4 * (with_outlier(rewards) + 100),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("policy", ["td3bc", "critic", "iql", "cql"])
def test_the_best_action_is_found(policy, change):
    """The logs mostly take the wrong choice, or act uniformly."""
    rng = np.random.default_rng(0)
    if policy in ("td3bc", "critic"):
        actions, best = rng.uniform(-1, 1, (len(CUES), 1)), [-0.5, 0.5]
        rewards = -np.square(actions[:, 0] - (CUES - 0.5))
    else:
        actions, best = np.where(rng.random(len(CUES)) < 0.45, CUES, 1 - CUES).astype(int), [0, 1]
        rewards = 1.0 * (actions == CUES)
    steps = zip(CUES, actions, CHANGES[change](rewards), strict=True)
    found = first_actions(policy, [([[cue]], [action], [r], True) for cue, action, r in steps])
    assert_allclose(found, best, atol=0.2)


@pytest.mark.parametrize(("offset", "best"), [(100, 1), (-100, 0)])
def test_where_an_action_ends_the_episode_an_offset_decides_which_is_best(offset, best):
    """Action 0 earns 1 more and ends the episode. Action 1 earns the offset a second time."""
    stop = [[0.0]], [0], [offset + 1.0], True
    go_on = [[0.0], [1.0]], [1, 0], [offset, offset], True
    assert first_actions("iql", [stop, go_on] * 100)[0] == best


def transform(rewards):
    steps = np.zeros(len(rewards))
    return fit_reward_transform(
        dt_cnt.write_store("x.h5", [(steps, steps, np.array(rewards), False)])
    )


@pytest.mark.parametrize(
    "rewards",
    [
        [0.0] * 999 + [1.0],  # a sparse reward
        [0.0, 0.1] * 490 + [-20.0] * 20,  # a rare disaster
        np.linspace(-16.3, -0.001, 1000),  # as in Pendulum
    ],
)
def test_usual_rewards_and_rare_events_stay_as_they_are(rewards):
    assert transform(rewards) == RewardTransform()


def test_clipping_is_announced(capsys):
    steps = np.zeros(1000)
    dt_cnt.write_store("x.h5", [(steps, steps, np.append(np.arange(999) % 2, -1e6), False)])
    dt_cnt.train_gym(SMALL | {"data": "x.h5", "policy": "iql", "steps": 1})
    assert "far from all others: 1. Training clips them to -1 and 1." in capsys.readouterr().out
