import tempfile
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dt_cnt import UserError, Windows, open_store, write_store
from tests.data.writers import stacks
from tests.helpers import make_episodes


def test_returns_to_go_take_nothing_from_the_next_episode():
    first, second = make_episodes([4, 3])
    episodes = [replace(first, rewards=[0, 1, 0, 2]), replace(second, rewards=[5, 5, 5])]
    batch = Windows(write_store("x.h5", episodes, game="Pong"), 4).gather([0])
    assert batch.returns_to_go.tolist() == [[3, 3, 2, 2]]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 7), st.booleans())
def test_every_window_equals_a_slice_of_its_own_episode(lengths, context, on_disk):
    episodes = make_episodes(lengths)
    with tempfile.TemporaryDirectory() as folder:
        windows = Windows(
            write_store(f"{folder}/x.h5", episodes, game="Pong"), context, on_disk=on_disk
        )
        rows = zip(*windows.gather(range(len(windows))), strict=True)
    for e in episodes:
        for step in range(len(e)):
            returns, states, actions, first_step, mask = next(rows)
            first = max(min(step, len(e) - context), 0)
            real = list(range(first, min(first + context, len(e))))
            assert first_step == first
            assert mask.tolist() == [k < len(real) for k in range(context)]
            assert actions[mask].tolist() == e.actions[real].tolist()
            assert returns[mask].tolist() == [e.rewards[t:].sum() for t in real]
            np.testing.assert_array_equal(states[mask], stacks(e.frames)[real])
            assert not states[~mask][:, -1].any()


def test_each_pass_visits_every_window_once_in_an_order_set_by_the_seed(store_path):
    windows = Windows(open_store(store_path), 3)
    drawn = torch.cat([windows.indices(update, 7) for update in range(40)])
    first, second = drawn[: len(windows)], drawn[len(windows) : 2 * len(windows)]
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(124))
    assert not torch.equal(first, second)
    assert torch.equal(windows.indices(3, 7), drawn[21:28])
    assert not torch.equal(windows.indices(3, 7, seed=1), drawn[21:28])
    assert windows.batch(0, 300).states.shape == (300, 3, 4, 84, 84)


def test_an_index_out_of_range_is_refused(store_path):
    with pytest.raises(IndexError, match="0 to 123"):
        Windows(open_store(store_path), 3).gather([-1])


@pytest.mark.parametrize("layout", [None, {}, {"compression": "gzip", "chunks": (7, 42, 84)}])
def test_frames_too_large_for_memory_are_read_from_any_hdf5_layout(layout, monkeypatch, capsys):
    store = write_store("x.h5", make_episodes([150, 3, 140, 9]), game="Pong")
    expected = Windows(store, 9, [3, 0, 2])
    if layout is not None:
        with h5py.File("x.h5", "r+") as file:
            file.create_dataset("frames", data=file.pop("frames")[:], **layout)
    monkeypatch.setattr("dt_cnt.runtime.limits.memory", lambda: 1e6)
    windows = Windows(store, 9, [3, 0, 2])
    assert "read from disk" in capsys.readouterr().out
    torch.testing.assert_close(windows.batch(0, 299), expected.batch(0, 299))
    torch.testing.assert_close(windows.frame_moments(), expected.frame_moments())
    with pytest.raises(UserError, match="more than this run's memory"):
        Windows(store, on_disk=False)


def test_a_damaged_chunk_on_disk_is_named():
    store = write_store("x.h5", make_episodes([20]), game="Pong")
    with h5py.File("x.h5", "r+") as file:
        file["frames"].id.write_direct_chunk((0, 0, 0), b"not deflate")
    with pytest.raises(UserError, match=r"x\.h5 is damaged"):
        Windows(store, 9, on_disk=True).batch(0, 2)
