"""Every outside format gives back the episodes that were written in it."""

import gzip
import json
from dataclasses import replace
from functools import partial

import h5py
import numpy as np
import pytest

from dt_cnt import open_store
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions
from tests.data import writers
from tests.helpers import assert_same_episodes, make_episodes

EPISODES = make_episodes([12, 5, 1, 9, 7, 3, 4, 6, 2, 8, 5, 11])  # over ten: 10 sorts before 2
EPISODES[3] = replace(EPISODES[3], terminated=False)
FORMS = {
    "dopamine": (writers.write_dopamine, "dqn-replay"),
    "d4rl-atari": (writers.write_d4rl, "dqn-replay"),
    "rl-unplugged": (writers.write_rlu, "dqn-replay"),
    "tfds": (writers.write_tfds, "dqn-replay"),
    "minari": (writers.write_minari, "other"),
    "minari arrow": (partial(writers.write_minari, data_format="arrow"), "other"),
    "d3rlpy": (writers.write_d3rlpy, "other"),
    "d3rlpy stacked": (partial(writers.write_d3rlpy, stacked=True), "other"),
    "d3rlpy padded": (partial(writers.write_d3rlpy, padding=range(99)), "other"),
    "d3rlpy v1": (writers.write_d3rlpy_v1, "other"),
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "copy").mkdir()
    return tmp_path / "copy"


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_recognised_and_gives_the_same_episodes(form, root, cli):
    write, source = FORMS[form]
    write(root, EPISODES)
    code, out, _ = cli("prepare-data", "import", root, "--out", "out.h5")
    store = open_store("out.h5")
    assert code == 0
    assert "fewer than 500,000" in out
    assert_same_episodes(store, EPISODES)
    assert (store.game, store.source) == ("Breakout", source)
    assert store.provenance.origin["format"] == form.split()[0]
    assert bool(store.provenance.differences()) == (source != "dqn-replay")


@pytest.mark.parametrize("form", FORMS)
def test_data_of_another_game_is_refused(form, root, refused):
    FORMS[form][0](root, EPISODES[:2])
    assert "Breakout data, but --game is Pong" in refused(
        "prepare-data", "import", root, "--game=pong"
    )


@pytest.mark.parametrize("keep", [0, 0.5, 0.97])
@pytest.mark.parametrize(
    "form", ["dopamine", "d4rl-atari", "rl-unplugged", "tfds", "minari", "d3rlpy"]
)
def test_truncated_and_empty_files_are_refused_by_name(form, keep, root, refused):
    FORMS[form][0](root, EPISODES)
    largest = max((p for p in root.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    if form == "minari":
        largest = next(root.rglob("main_data.hdf5"))
    largest.write_bytes(largest.read_bytes()[: int(keep * largest.stat().st_size)])
    assert largest.name in refused("prepare-data", "import", root)


def test_the_real_shard(real_sample):
    store = import_path(real_sample, ReadOptions("asterix"))
    assert store.lengths.tolist() == [854, 310]
    assert store.returns.tolist() == [40, 17]
    assert (store.source, store.num_actions, store.rewards_clipped) == ("dqn-replay", 9, True)


def test_reward_shift_is_a_setting(root):
    writers.write_rlu(root, EPISODES[:1])
    [episode] = import_path(root, ReadOptions(reward_shift=0))
    np.testing.assert_array_equal(episode.rewards[:-1], EPISODES[0].rewards[1:])


def test_a_shard_that_was_gunzipped_or_renamed(root):
    path = writers.write_rlu(root, EPISODES)
    renamed = root / "download (1)"
    renamed.write_bytes(path.read_bytes())
    path.write_bytes(gzip.decompress(path.read_bytes()))
    assert_same_episodes(import_path(path, ReadOptions()), EPISODES)
    assert_same_episodes(import_path(renamed, ReadOptions("Breakout"), overwrite=True), EPISODES)


def flipped(data):
    return data[:500] + bytes([data[500] ^ 1]) + data[501:]


FEATURES = writers.rlu_features(EPISODES[0])
HUGE = (2**50).to_bytes(8, "little")
BAD_RECORDS = {
    "checksum": flipped(writers.record(writers.example(FEATURES))),
    "the limit is": HUGE + writers.checksum(HUGE),
    "single transitions": writers.record(writers.example({"o_t": [b"x"], "a_t": [1]})),
    "not a tf.train.Example": writers.record(b"\xff\xff\xff"),
    "12 frames, 1 actions": writers.record(writers.example(FEATURES | {"actions": [1]})),
    "action 7": writers.record(writers.example(FEATURES | {"actions": [7] * 12})),
    "84x84 PNG": writers.record(
        writers.example(FEATURES | {"observations": [writers.png(np.zeros((9, 9), np.uint8))] * 12})
    ),
}


@pytest.mark.parametrize("cause", BAD_RECORDS)
def test_bad_records(cause, root, refused):
    path = writers.write_rlu(root, EPISODES[:1])
    path.write_bytes(gzip.compress(BAD_RECORDS[cause]))
    error = refused("prepare-data", "import", root)
    assert cause in error
    assert path.name in error


def test_tfds_checkpoints_come_from_the_records(root):
    writers.write_tfds(root, EPISODES)
    store = import_path(root, ReadOptions(checkpoints=(2, 4)))
    assert_same_episodes(store, EPISODES[2:5])
    assert store.origins.tolist() == [2, 3, 4]


def test_a_padded_d3rlpy_dump_loses_its_fragment(root):
    writers.write_d3rlpy(root, EPISODES, padding=range(1, 99))
    assert_same_episodes(import_path(root, ReadOptions()), EPISODES[1:])


@pytest.mark.parametrize("chunks", [None, True])
def test_an_hdf5_header_that_claims_more_than_the_file_holds(chunks, root, refused):
    with h5py.File(writers.write_d3rlpy(root, EPISODES[:1]), "r+") as file:
        del file["rewards_0"]
        file.create_dataset("rewards_0", (10**12, 1), "f4", chunks=chunks)
    assert "claims shape" in refused("prepare-data", "import", root)


def test_minari_screens_are_shrunk_and_their_differences_recorded(root):
    from gymnasium.envs.registration import EnvSpec

    screens = np.zeros((3, 210, 160, 3), np.uint8)
    screens[:, :105] = (200, 72, 72)  # Breakout's red, which ALE draws as grey 110
    options = {"repeat_action_probability": 0, "frameskip": 4}
    spec = EnvSpec("ALE/Breakout-v5", "ale_py.env:AtariEnv", kwargs=options)
    writers.write_minari(root, [replace(EPISODES[5], frames=screens)], jpeg=True, env_spec=spec)
    store = import_path(root, ReadOptions())
    assert np.abs(store[0].frames[:, :38].astype(int) - 110).max() <= 2
    assert store[0].frames[:, 46:].max() <= 2
    assert (store.protocol.sticky, store.protocol.max_pool) == (0, False)
    assert "JPEG" in store.provenance.unreplayable


def test_minari_metadata_cannot_make_us_import_a_module(root, refused, monkeypatch):
    (root / "planted.py").write_text("open('ran', 'w')\n")
    monkeypatch.syspath_prepend(root)
    path = writers.write_minari(root, EPISODES[:1]) / "metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    spec = {"id": "Breakout-v0", "entry_point": "planted:Env", "additional_wrappers": []}
    path.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    assert "action spaces" in refused("prepare-data", "import", root)
    assert not (root.parent / "ran").exists()
