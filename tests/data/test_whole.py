"""Data is read whole and rightly, or refused by name."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from dt_cnt import open_store
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions
from tests.data import writers
from tests.helpers import assert_same_episodes, make_episodes

EPISODES = make_episodes([12, 5, 9])
ROOT = Path("source")
gymnasium.register_envs(ale_py)


def split_by_checkpoint():
    for checkpoint, episode in zip((0, 7, 49), EPISODES, strict=True):
        folder = writers.write_tfds(Path(str(checkpoint)), [episode])
        ROOT.mkdir(exist_ok=True)
        shutil.copy(folder / "dataset_info.json", ROOT)
        name = f"X-checkpoint_{checkpoint:02d}.tfrecord-00000-of-00001"
        next(folder.glob("*.tfrecord*")).rename(ROOT / name)


def test_tfds_with_a_split_for_each_checkpoint():
    split_by_checkpoint()
    store = import_path(ROOT, ReadOptions())
    assert_same_episodes(store, EPISODES)
    assert store.origins.tolist() == [0, 7, 49]
    assert_same_episodes(
        import_path(ROOT, ReadOptions(checkpoints=(5, 9)), overwrite=True), EPISODES[1:2]
    )


@pytest.mark.parametrize(
    ("write", "pattern", "name"),
    [
        (writers.write_rlu, "run_1*", "run_1-00000-of-00001"),
        (writers.write_tfds, "*.tfrecord*", "other-train.tfrecord-00000-of-00001"),
        (writers.write_dopamine, "*action_ckpt*", "other_action_ckpt.0.gz"),
    ],
)
def test_two_files_for_one_place_are_refused(write, pattern, name, refused):
    write(ROOT, EPISODES)
    path = next(ROOT.rglob(pattern))
    shutil.copy(path, path.with_name(name))
    assert name in refused("prepare-data", "import", ROOT)


def test_what_is_passed_over_or_missing_is_said(cli):
    path = writers.write_rlu(ROOT, EPISODES)
    shutil.copy(path, path.with_name("run_1-00003-of-00050 (1)"))
    shutil.copy(path, path.with_name("run_2-00000-of-00050"))
    (ROOT / "broken.h5").write_bytes(b"no")
    out = cli("prepare-data", "import", ROOT)[1]
    for notice in ("00050 (1)", "1 of 50 shards", "has 2 runs", "broken.h5 is damaged"):
        assert notice in out


def recorded(wrap=lambda env: env, episodes=EPISODES, **options):
    """Write a data set with the description that Gymnasium gives of a real environment."""
    spec = wrap(gymnasium.make("ALE/Breakout-v5", **options)).spec
    for wrapper in spec.additional_wrappers:
        (wrapper.kwargs or {}).pop("func", None)  # which JSON cannot hold
    return writers.write_minari(ROOT, episodes, env_spec=spec)


@pytest.mark.parametrize(
    ("wrap", "options", "cause"),
    [
        (
            lambda env: wrappers.AtariPreprocessing(env, terminal_on_life_loss=True),
            {"frameskip": 1},
            "terminal_on_life_loss",
        ),
        (lambda env: env, {"mode": 8, "difficulty": 1}, "mode=8, difficulty=1"),
    ],
)
def test_minari_of_another_game_than_is_played_is_refused(wrap, options, cause, refused):
    recorded(wrap, **options)
    assert cause in refused("prepare-data", "import", ROOT)


def small_and_grey(env):
    return wrappers.ResizeObservation(wrappers.GrayscaleObservation(env), (84, 84))


@pytest.mark.parametrize(
    ("wrap", "options", "protocol"),
    [
        (lambda e: small_and_grey(wrappers.MaxAndSkipObservation(e, 4)), {"frameskip": 1}, {}),
        (small_and_grey, {}, {"max_pool": False}),
        (wrappers.AtariPreprocessing, {"frameskip": 1}, {"noop_max": 30}),
        (
            lambda env: wrappers.AtariPreprocessing(env, 0, frame_skip=1),
            {"max_num_frames_per_episode": 400},
            {"max_pool": False, "max_steps": 100},
        ),
    ],
)
def test_minari_wrappers_give_the_protocol(wrap, options, protocol):
    recorded(wrap, **options)
    store = import_path(ROOT, ReadOptions())
    assert store.protocol.model_dump(exclude_defaults=True) == protocol
    assert store.provenance.unreplayable == ""


@pytest.mark.parametrize(("scale", "clipped"), [(1, True), (25, False)])
def test_minari_rewards_under_a_transform_are_judged_by_their_values(scale, clipped):
    episodes = [replace(episode, rewards=scale * episode.rewards) for episode in EPISODES]
    recorded(lambda env: wrappers.TransformReward(env, np.sign), episodes)
    assert import_path(ROOT, ReadOptions()).rewards_clipped == clipped


def test_minari_names_what_it_does_not_understand(cli):
    halves = [replace(episode, rewards=episode.rewards / 2) for episode in EPISODES]
    path = recorded(lambda env: wrappers.DelayObservation(env, 1), halves) / "metadata.json"
    path.write_text(path.read_text().replace("full_action_space", "wind"))
    out = cli("prepare-data", "import", ROOT, "--out=x.h5")[1]
    assert "not whole numbers" in out
    for name in ("wrapper DelayObservation", "argument wind"):
        assert name in out
        assert name in " ".join(open_store("x.h5").provenance.notes)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_minari_from_before_its_metadata_named_the_encoding(jpeg, data_format):
    path = writers.write_minari(ROOT, EPISODES, jpeg, data_format) / "metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["jpeg_encoding"]
    path.write_text(json.dumps(metadata))
    store = import_path(ROOT, ReadOptions())
    assert ("JPEG" in store.provenance.unreplayable) == jpeg
    error = np.abs(store[0].frames.astype(int) - EPISODES[0].frames).mean()
    assert error < 9 if jpeg else error == 0


def test_too_little_built_in_data_gets_a_notice(cli):
    out = cli("prepare-data", "builtin", "--game=Breakout", "--transitions=1")[1]
    assert "no range of returns" in out
