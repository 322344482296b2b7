import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dt_cnt import open_store
from dt_cnt.data.provenance import AtariProvenance
from dt_cnt.training.collector.replay import Replay
from dt_cnt.training.collector.settings import DqnSettings
from dt_cnt.training.collector.trainer import DqnTrainer
from tests.data.writers import stacks
from tests.helpers import make_episodes, start_script, wait_until
from tests.tasks import loss_of

SMALL = (
    "channels=[4,4,4]",
    "hidden=8",
    "warmup=200",
    "num_envs=2",
    "update_period=50",
    "capacity=500",
)
COMMAND = "collect", "--game", "Breakout", "--out", "x.h5", "--set", *SMALL


@pytest.mark.parametrize("horizon", [1, 3])
def test_sampled_transitions_equal_a_plain_reference_after_the_ring_wraps(horizon):
    episodes = make_episodes([9, 2, 13, 6, 11])
    replay, expected = Replay(24, 1, horizon, 0.5), {}
    for e in episodes:
        replay.add_episode(e)
        for t, stack in enumerate(stacks(e.frames)):
            reward = sum(r * 0.5**i for i, r in enumerate(e.rewards[t : t + horizon]))
            later = stacks(e.frames)[t + horizon] if t + horizon < len(e) else None
            expected[stack.tobytes()] = e.actions[t], reward, later
    batch = replay.sample(300, np.random.default_rng(0))
    assert len({states[0].tobytes() for states in batch.walk.numpy()}) == 24 - 3 - horizon
    for states, [action], [reward], [discount], _ in zip(*map(np.asarray, batch), strict=True):
        *wanted, later = expected[states[0].tobytes()]
        assert [action, reward, discount] == [*wanted, 0 if later is None else 0.5**horizon]
        assert later is None or np.array_equal(states[1], later)


def test_q_values_converge_to_the_discounted_return():
    [episode] = make_episodes([3])
    episode = replace(episode, actions=np.array([1, 1, 1]), rewards=np.array([0, 0, 1.0]))
    options = {"channels": (4, 4, 4), "hidden": 32, "num_envs": 1, "batch_size": 8, "capacity": 99}
    settings = DqnSettings(**options, warmup=0, lr=2e-3, discount=0.5, target_period=1)
    provenance = AtariProvenance(game="Breakout", source="collected", rewards_clipped=True)
    task = DqnTrainer(provenance, settings, 1, Path("log"), torch.device("cpu"))
    for action in list(range(4)) * 2:
        task.replay.add_episode(replace(episode, actions=np.full(3, action)))
    for update in range(500):
        task.steps = 10**6 + update  # so that it never plays
        loss_of(task, update).backward()
        task.optimisers["model"].step()
        task.optimisers["model"].zero_grad()
    values = task.networks.online(torch.from_numpy(stacks(episode.frames)))
    assert values.mean(1).tolist() == pytest.approx([0.25, 0.5, 1], abs=0.05)


def test_dopamines_epsilon():
    steps = [0, 20_000, 145_000, 270_000, 10**7]
    assert [DqnSettings().epsilon(step) for step in steps] == pytest.approx(
        [1, 1, 0.505, 0.01, 0.01]
    )


def test_a_killed_collector_resumes_and_its_store_verifies(cli, refused):
    process = start_script("prepare_data.py", *COMMAND, "--steps", 10**5)
    wait_until(Path("x-replay/checkpoint.pt").exists, process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    first_block = open_store("x-replay/log/00000.h5").fingerprint
    assert "hidden = 8, not 9" in refused("prepare-data", *COMMAND, "hidden=9")
    code, out, _ = cli("prepare-data", *COMMAND, "--steps", 5000, "--transitions", 3000)
    assert code == 0
    assert "Resuming" in out
    assert "in raw score" in out
    assert "mean clipped return" in out
    assert open_store("x-replay/log/00000.h5").fingerprint == first_block
    store = open_store("x.h5")
    assert (store.source, store.rewards_clipped) == ("collected", True)
    assert 3000 <= len(store.actions) < 3000 + store.lengths.max()
    assert store.origins[0] == 0 < store.origins[-1]
    assert "update_period=50" in store.provenance.differences()[-1]
    assert json.loads(cli("prepare-data", "verify", "x.h5", "--json")[1])["status"] == "passed"


def test_a_store_is_replaced_only_while_its_log_is_there(cli, refused):
    collect = "prepare-data", *COMMAND, "--steps"
    assert cli(*collect, 1000)[0] == 0
    shutil.copytree("x-replay", "shorter-replay")
    shorter = open_store("x.h5").steps
    assert cli(*collect, 2000)[0] == 0
    kept = Path("x.h5").read_bytes()
    assert open_store("x.h5").steps > shorter
    shutil.rmtree("x-replay")
    assert "from 2,000 steps of a DQN" in refused(*collect, 1000)
    Path("shorter-replay").rename("x-replay")
    assert "--overwrite" in refused(*collect, 1000)
    assert Path("x.h5").read_bytes() == kept
    assert cli(*collect, 1000, "--overwrite")[0] == 0
    assert open_store("x.h5").steps == shorter


@pytest.mark.parametrize(("terminal", "expected"), [(False, [7, 0.125]), (True, [4, 0])])
def test_a_lost_life_may_end_a_td_target_but_not_a_frame_stack(terminal, expected):
    [episode] = make_episodes([6])
    replay = Replay(20, 1, 3, 0.5, terminal)
    replay.add_episode(replace(episode, rewards=np.ones(6)), lives_lost=[1])
    batch = replay.gather(np.array([0, 0]), np.array([1, 2]))
    assert [4 * batch.rewards[0].item(), batch.discounts[0].item()] == expected
    np.testing.assert_array_equal(batch.states[1, 0], stacks(episode.frames)[2])


def test_the_background_is_fitted_again_as_the_steps_double_until_the_buffer_is_full():
    options = {"encoder": "objects", "hidden": 8, "num_envs": 1, "batch_size": 2}
    settings = DqnSettings(**options, warmup=20, update_period=10, capacity=100)
    provenance = AtariProvenance(game="Breakout", source="collected", rewards_clipped=True)
    task = DqnTrainer(provenance, settings, 200, Path("log"), torch.device("cpu"))
    finder, fitted_at = task.networks.online[0].finder, []
    for update in range(20):
        finder.median.fill_(-1)
        list(task.losses(update, "model"))
        if finder.median.min() >= 0:
            fitted_at.append(task.steps)
            frames = np.sort(task.replay.frames[0, : task.steps], axis=0)
            np.testing.assert_array_equal(finder.median, frames[(task.steps - 1) // 2])
    assert fitted_at == [20, 40, 80]


def test_the_sample_for_the_background_is_spread_over_the_lanes():
    replay, episodes = Replay(40, 2, 1, 0.9), make_episodes([9, 7])
    for episode in episodes:
        replay.add_episode(episode)
    reached = np.concatenate([episode.frames[:7] for episode in episodes])
    np.testing.assert_array_equal(replay.seen(), reached)
    np.testing.assert_array_equal(replay.seen(4), reached[::3])
