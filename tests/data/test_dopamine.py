"""The ring of a Dopamine checkpoint, and our export of it."""

import gzip
import io
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dt_cnt import open_store, write_store
from dt_cnt.data.discover import locate, open_source
from dt_cnt.data.importer import import_path
from dt_cnt.data.sampler import sample
from dt_cnt.data.source import ReadOptions
from tests.data.writers import dopamine_rows, save_gz, write_checkpoint, write_dopamine
from tests.helpers import assert_same_episodes, make_episodes

REQUEST = ReadOptions("Breakout")
EPISODES = make_episodes([9, 6, 11, 8])


def read(folder):
    parts = open_source(locate(folder, REQUEST), REQUEST).shards
    return list(sample(parts, "Breakout", 10**6))


def by_content(episodes):
    return sorted(episodes, key=lambda e: e.frames.tobytes())


@given(
    st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=8),
    st.integers(8, 60),
    st.integers(0, 6),
)
def test_any_ring_gives_exactly_the_episodes_that_lie_whole_in_it(shapes, capacity, unfinished):
    made = make_episodes([length for length, _ in shapes] + [7])
    episodes = [replace(e, terminated=over) for e, (_, over) in zip(made, shapes, strict=False)]
    rows = dopamine_rows(episodes) + dopamine_rows(made[-1:])[: 4 + unfinished - (unfinished == 6)]
    starts = np.cumsum([0] + [3 + len(e) for e in episodes])
    expected = [e for e, s in zip(episodes, starts, strict=False) if s >= len(rows) - capacity]
    with tempfile.TemporaryDirectory() as folder:
        found = read(write_checkpoint(Path(folder), rows, capacity=capacity))
    assert_same_episodes(by_content(found), by_content(expected))


def test_a_checkpoint_that_starts_and_ends_in_mid_episode(tmp_path):
    write_checkpoint(tmp_path, dopamine_rows(EPISODES)[5:-2])
    assert_same_episodes(read(tmp_path), EPISODES[1:3])


def test_a_repacked_copy_without_padding_loses_no_step(tmp_path):
    write_checkpoint(tmp_path, dopamine_rows(EPISODES, padded=False))
    assert_same_episodes(read(tmp_path), EPISODES)


def test_a_games_own_black_screens_are_steps(tmp_path):
    [episode] = make_episodes([20])
    episode.frames[5:11] = episode.actions[6:9] = episode.rewards[6:9] = 0
    write_checkpoint(tmp_path, dopamine_rows([episode]))
    assert_same_episodes(read(tmp_path), [episode])


def test_only_the_start_of_a_large_checkpoint_is_held_in_memory(tmp_path):
    write_checkpoint(tmp_path, dopamine_rows(EPISODES), capacity=20_000)  # 141 MB of frames
    tracemalloc.start()
    found = read(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same_episodes(found, EPISODES)
    assert peak < 30e6


def test_a_file_of_several_gzip_members_is_whole(tmp_path):
    path = write_checkpoint(tmp_path, dopamine_rows(EPISODES)) / "$store$_observation_ckpt.0.gz"
    data = gzip.decompress(path.read_bytes())
    path.write_bytes(gzip.compress(data[:9999]) + gzip.compress(data[9999:]))
    assert_same_episodes(read(tmp_path), EPISODES)


def test_unclipped_rewards_are_not_dqn_replay(tmp_path):
    write_dopamine(tmp_path, [replace(e, rewards=e.rewards * 7) for e in EPISODES])
    store = import_path(tmp_path, REQUEST)
    assert (store.source, store.rewards_clipped, store.rewards.max()) == ("other", False, 7)


def absurd_header():
    buffer = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 84, 84)}
    np.lib.format.write_array_header_1_0(buffer, header)
    return gzip.compress(buffer.getvalue())


DAMAGE = {
    "is missing": ("$store$_reward", lambda path: path.unlink()),
    "which rows hold data": ("add_count", lambda path: path.unlink()),
    "not of the same checkpoint": ("$store$_action", lambda path: save_gz(path, np.zeros(5, int))),
    "claims 1,000,000,000,000": ("$store$_observation", lambda p: p.write_bytes(absurd_header())),
    "holds object": ("$store$_action", lambda path: save_gz(path, np.array([{}] * 53))),
    "expected rows of shape": ("$store$_observation", lambda p: save_gz(p, np.zeros((53, 64, 64)))),
    "not a gzipped array": ("$store$_terminal", lambda path: path.write_text("<Error>403</Error>")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, tmp_path, refused):
    name, damage = DAMAGE[cause]
    damage(write_dopamine(tmp_path, EPISODES) / f"{name}_ckpt.0.gz")
    error = refused("prepare-data", "import", tmp_path / "Breakout")
    assert cause in error
    assert name in error


def test_truncation_is_noticed_even_beyond_the_rows_wanted(tmp_path, refused):
    path = write_dopamine(tmp_path, EPISODES) / "$store$_observation_ckpt.0.gz"
    path.write_bytes(path.read_bytes()[:-40])
    assert "truncated" in refused("prepare-data", "import", "Breakout", "--transitions", 3)


@pytest.mark.parametrize("options", [[], ["--capacity", 30]])
def test_an_export_imports_to_the_same_store_and_is_not_promoted(options, cli):
    episodes = [replace(e, terminated=i != 3, origin=i / 10) for i, e in enumerate(EPISODES)]
    store = write_store("mine.h5", episodes, game="Pong", rewards_clipped=True, sticky=0)
    assert (
        cli("prepare-data", "export", "mine.h5", "--to", "dopamine", "--out", "x", *options)[0] == 0
    )
    assert cli("prepare-data", "import", "x", "--out", "back.h5")[0] == 0
    back = open_store("back.h5")
    assert (back.fingerprint, back.game, back.source) == (store.fingerprint, "Pong", "other")
    assert back.protocol == store.protocol
    assert back.origins.tolist() == [0, 0.1, 0.2, 0.3]


def test_export_leaves_an_occupied_folder_alone(store_path, refused):
    Path("x").mkdir()
    Path("x/notes.txt").write_text("mine")
    assert "not an empty" in refused(
        "prepare-data", "export", store_path, "--to=dopamine", "--out=x"
    )
    assert [path.name for path in Path("x").iterdir()] == ["notes.txt"]
