"""Small tasks whose right answers are known, learnt in seconds."""

import gymnasium
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dt_cnt
from dt_cnt.algos.dt_actor import DtActor

SMALL = {"model.width": 32, "model.layers": 1, "optim.warmup_targets": 0, "optim.lr": 5e-3}
SMALL |= {"data": "x.h5", "eval_episodes": 0, "out": "run", "batch_size": 32}
SMALL |= {"model.timesteps": False, "allow_unused": True}


class Lamps(gymnasium.Env):
    """Six times, one of three lamps lights. Naming it pays 1."""

    observation_space = action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.lamp = 0, int(self.np_random.integers(3))
        return self.lamp, {}

    def step(self, action):
        reward, self.steps = float(action == self.lamp), self.steps + 1
        self.lamp = int(self.np_random.integers(3))
        return self.lamp, reward, self.steps == 6, False, {}


gymnasium.register("Lamps-v0", Lamps)


@pytest.fixture
def _lamps():
    rng, episodes = np.random.default_rng(0), []
    for skill in np.tile([0, 0.3, 0.7, 1], 100):
        lamps, right = rng.integers(3, size=6), rng.random(6) < skill
        episodes.append(
            (lamps, np.where(right, lamps, (lamps + rng.integers(1, 3, 6)) % 3), 1.0 * right)
        )
    dt_cnt.write_store("x.h5", episodes, env=gymnasium.make("Lamps-v0"))


@pytest.mark.usefixtures("_lamps")
def test_a_decision_transformer_learns_a_task_and_obeys_its_target():
    dt_cnt.train_gym(SMALL | {"steps": 500, "method": "cnt-plus"})
    rows = dt_cnt.evaluate("run", seeds=30, target_return=[6, 3, 0])["targets"]
    assert [row["mean"] for row in rows] == pytest.approx([6, 3, 0], abs=0.4)  # chance gives 2


def test_cql_finds_the_values_of_a_chain_and_the_better_of_two_habits():
    """In state 0, action 1 leads to state 1 and a reward. Most of the data stops at once."""
    far, near = ([0, 1], [1, 0], [0.0, 1.0]), ([0], [0], [0.25])
    dt_cnt.write_store("x.h5", [far, near, near] * 10)
    chosen = {"policy": "cql", "steps": 300, "cql.discount": 0.5, "cql.target_period": 20}
    dt_cnt.train_gym(SMALL | chosen | {"cql.alpha": 0})
    values = dt_cnt.load_policy("run").model(torch.arange(2))
    assert [*values[0].tolist(), values[1, 0].item()] == pytest.approx([0.25, 0.5, 1], abs=0.02)
    dt_cnt.train_gym(SMALL | chosen | {"cql.alpha": 10, "out": "timid"})
    policies = [dt_cnt.load_policy(run) for run in ("run", "timid")]
    assert [policy.reset() or policy.act(0) for policy in policies] == [1, 0]


def one_choice(modes, shares):
    """Episodes of one step, whose action is one of the modes, in a Box from 0 to 10."""
    rng, env = np.random.default_rng(0), gymnasium.make("Pendulum-v1")
    env.action_space = gymnasium.spaces.Box(0, 10, (len(modes[0]),))
    actions = rng.permutation(np.repeat(modes, shares, axis=0)).astype("f4")
    dt_cnt.write_store(
        "x.h5", [(np.zeros((len(actions), 3)), actions, np.zeros(len(actions)))], env=env
    )


def draws(count, **style):
    from dt_cnt.evaluation.policy import BatchedPolicy, rollout_generator

    policy = dt_cnt.load_policy("run", **style)
    games = BatchedPolicy(
        policy._agent, policy._config, [0.0] * count, [rollout_generator(0)] * count
    )
    return np.array(games.act(np.zeros((count, 3)), np.zeros(count)))


def test_twenty_steps_draw_each_good_action_at_its_share_where_one_step_draws_none():
    modes, shares = np.array([[1, 2], [9, 3], [5, 9]]), [500, 300, 200]
    one_choice(modes, shares)
    dt_cnt.train_gym(
        SMALL | {"cnt": True, "steps": 800, "model.context": 1, "batch_size": 128, "policy": "bc"}
    )
    near = {n: np.abs(draws(1000, sample_steps=n)[:, None] - modes).max(2) < 1 for n in (1, 20)}
    assert near[1].sum() == 0
    assert near[20].sum() >= 900
    assert near[20].sum(0) == pytest.approx(shares, abs=100)


def test_a_gaussian_head_learns_the_mean_and_the_spread():
    one_choice([[2], [8]], [250, 750])
    dt_cnt.train_gym(
        SMALL | {"model.gaussian": True, "steps": 200, "model.context": 1, "batch_size": 128}
    )
    assert draws(2, temperature=0) == pytest.approx(6.5, abs=0.2)
    low, high = np.quantile(draws(2000), [0.1587, 0.8413])
    assert (high - low) / 2 == pytest.approx(6 * np.sqrt(0.25 * 0.75), rel=0.1)


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_remembering_the_earlier_steps_changes_no_draw(preset):
    chosen = {"env": "Pendulum-v1", "transitions": 200, "preset": preset, "cnt": True, "steps": 2}
    dt_cnt.train_gym(
        SMALL
        | chosen
        | {"data": "builtin", "model.layers": 2, "cnt.init": "xavier", "model.context": 3}
    )
    found, tokens = [], []
    for split in (True, False):
        policy = dt_cnt.load_policy("run", sample_steps=4)
        policy.model.transformer.register_forward_pre_hook(
            lambda _, x: tokens.append(x[0].shape[1])
        )
        policy.reset(seed=0)
        assert isinstance(policy._batch.actor, DtActor)
        policy._batch.actor.cache_features = split
        found.append([policy.act(np.full(3, step / 5), -1.0) for step in range(6)])
    assert_close(*found, atol=1e-5, rtol=1e-4)
    assert (tokens[20:24], tokens[-4:]) == ([9, 3, 3, 3], [9] * 4)
