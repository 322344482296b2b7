"""Against the real dopamine-rl. `make conformance` runs these, in an environment of their own."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from dopamine.tf.replay_memory.circular_replay_buffer import OutOfGraphReplayBuffer

from dt_cnt import write_store
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.formats.dopamine_export import export_dopamine
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions
from dt_cnt.envs.atari.emulator import AtariEnv
from tests.helpers import assert_same_episodes, make_episodes

EPISODES = make_episodes([20, 31, 12, 25, 18])  # with padding: 23, 34, 15, 28 and 21 rows
EPISODES[2] = replace(EPISODES[2], terminated=False)


def buffer(capacity):
    return OutOfGraphReplayBuffer((84, 84), 4, capacity, batch_size=8)


@pytest.mark.parametrize(
    ("capacity", "unadded", "whole"),
    [
        pytest.param(500, 0, [0, 1, 2, 3, 4], id="part-filled"),
        pytest.param(121, 0, [0, 1, 2, 3, 4], id="exactly full"),
        pytest.param(500, 5, [0, 1, 2, 3], id="mid-episode"),
        pytest.param(110, 0, [1, 2, 3, 4], id="wrapped, an episode across the seam"),
        pytest.param(90, 5, [2, 3], id="wrapped and mid-episode"),
    ],
)
def test_we_read_what_its_buffer_writes(capacity, unadded, whole):
    memory = buffer(capacity)
    steps = [(e, t) for e in EPISODES for t in range(len(e))]
    for e, t in steps[: len(steps) - unadded]:
        last = t == len(e) - 1
        memory.add(e.frames[t], e.actions[t], e.rewards[t], last and e.terminated, episode_end=last)
    Path("Breakout").mkdir()
    memory.save("Breakout", 0)
    assert_same_episodes(import_path(Path("Breakout"), ReadOptions()), [EPISODES[i] for i in whole])


@pytest.mark.parametrize("capacity", [None, 500])
def test_its_buffer_loads_and_samples_our_export(capacity):
    export_dopamine(write_store("x.h5", EPISODES, game="Breakout"), Path("out"), capacity)
    memory = buffer(500)
    memory.load("out", 0)
    assert memory.add_count == 121
    row = 0
    for e in EPISODES:
        row += 3
        n = len(e) - (e is EPISODES[-1])  # Dopamine never samples its newest row
        rows = list(range(row, row + n))
        states, actions, rewards, *_, ends, _ = memory.sample_transition_batch(n, rows)
        np.testing.assert_array_equal(states[..., -1], e.frames[:n])
        assert not states[0, ..., :3].any()
        np.testing.assert_array_equal([actions, rewards], [e.actions[:n], e.rewards[:n]])
        np.testing.assert_array_equal(ends, np.arange(n) == len(e) - 1)
        row += len(e)
    assert memory.sample_transition_batch()[0].shape == (8, 84, 84, 4)


@pytest.mark.parametrize("game", ["Breakout", "Pong", "Qbert", "Seaquest"])
def test_its_preprocessing_gives_our_frames(game, monkeypatch):
    # dopamine-rl imports OpenAI's baselines without requiring it, and uses it only for PPO.
    monkeypatch.setitem(sys.modules, "baselines.common", SimpleNamespace(atari_wrappers=None))
    from dopamine.discrete_domains import atari_lib

    theirs = atari_lib.create_atari_environment(game, sticky_actions=False, use_legacy_gym=False)
    ours, rng = AtariEnv(game, Emulation(sticky=0)), np.random.default_rng(0)
    assert theirs.action_space.n == ours.action_space.n
    np.testing.assert_array_equal(theirs.reset()[..., 0], ours.reset()[0])
    for action in rng.integers(ours.action_space.n, size=1500):
        frame, reward, over, _ = theirs.step(action)
        our_frame, *outcome = ours.step(action)[:3]
        assert outcome == [reward, over]
        if over:
            break
        np.testing.assert_array_equal(frame[..., 0], our_frame)
