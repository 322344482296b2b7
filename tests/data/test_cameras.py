"""Reading LeRobot's cameras and tasks."""

import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal

import dt_cnt
from dt_cnt.data import observations
from dt_cnt.data.cameras import shrink
from dt_cnt.data.joining import joined
from dt_cnt.data.windows import Windows
from tests.data.filmed import (
    FPS,
    LENGTHS,
    TASKS,
    change_info,
    filmed,
    numbers_in,
    video_of,
    write_video,
)
from tests.data.logs import imported, question

IMPORT = "prepare-data", "import", "set", "--out=x.h5"


def assert_in_step(store):
    for episode in store:
        frames, state = (episode.observations[key] for key in ("images.top", "state"))
        assert numbers_in(frames) == state[:, 0].tolist()
        assert_allclose(frames[:, -2, 5].mean(0), [200, 0, 0], atol=12)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1", None])
def test_each_row_gets_its_own_frame(version, codec):
    store = imported(filmed(version, codec))
    assert store.lengths.tolist() == LENGTHS
    assert store[0].observations["images.top"].shape == (7, 48, 96, 3)
    assert store.read_fingerprint() == store.fingerprint
    assert_in_step(store)


def test_a_sample_of_the_episodes_at_another_size(cli, refused):
    filmed(3)
    flags = "--transitions=10", "--seed=1"
    assert "from 128x64 to 32x16" in cli(*IMPORT, *flags, "--camera-size=32")[1]
    store = dt_cnt.open_store("x.h5")
    assert len(store) < len(LENGTHS)
    assert_in_step(store)
    assert "holds other data" in refused(*IMPORT, *flags)
    assert "is for a LeRobot folder" in refused("prepare-data", "import", "x.h5", "--camera-size=8")


def test_gr00ts_late_timestamps_and_wrong_chunks_shift_nothing():
    filmed(lengths=[4, 2], timestamp=np.divide([1, 2, 3, 4, 1, 2], FPS))
    pattern = "videos/chunk-{episode_index:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    change_info(lambda info: info.update(video_path=pattern))
    assert_in_step(imported("set"))


@pytest.mark.parametrize("frames", [4, 6])
def test_a_video_of_another_length_is_refused(frames, refused):
    filmed(lengths=[3, 5])
    write_video(video_of(1), range(frames))
    assert f"has {frames} frames, but episode 1 has 5 rows" in refused(*IMPORT)


def test_a_dropped_frame_is_refused_though_the_count_is_right():
    filmed(lengths=[5])
    write_video(video_of(0), range(5), times=[0, 1, 3, 4, 5])
    message, _ = question("set")
    assert "out of step with episode 0: its frame 2" in message
    assert_in_step(imported("set", "ignore=timestamp"))


@pytest.mark.parametrize(
    ("episodes", "said"), [([1], "the same frames of"), ([2], "has 11 frames from")]
)
def test_an_episode_at_the_wrong_place_in_its_file_is_refused(episodes, said, refused):
    table = pd.read_parquet(path := f"{filmed(3)}/meta/episodes/chunk-000/file-000.parquet")
    table.loc[episodes, table.columns.str.endswith("timestamp")] += 1 / FPS
    table.to_parquet(path)
    assert said in refused(*IMPORT)


def test_bad_videos_are_named(refused):
    filmed(lengths=[3, 5])
    whole = (path := video_of(1)).read_bytes()
    for content, said in [
        (b"version https://git-lfs", "Git LFS"),
        (whole[: len(whole) // 2], "episode_000001.mp4"),
        (b"ffconcat version 1.0\nfile episode_000000.mp4\n" + b"#" * 200, "as an MP4 video"),
    ]:
        path.write_bytes(content)
        assert said in refused(*IMPORT)
    write_video(path, range(5), height=32)
    assert "one size" in refused(*IMPORT)
    change_info(lambda info: info.update(video_path="../{episode_index}.mp4"))
    assert "outside it" in refused(*IMPORT)
    change_info(lambda info: info.pop("video_path"))
    assert "does not say where" in refused(*IMPORT)


@pytest.mark.parametrize("given", [(), ("observation=state,images.left,images.top", "reward=-")])
def test_cameras_without_files_are_refused_with_a_line_that_works(given):
    filmed(lengths=[3])
    more = {f"observation.images.{side}": {"dtype": "video"} for side in ("left", "right")}
    more["observation.depth"] = {"dtype": "video", "info": {"video.is_depth_map": True}}
    change_info(lambda info: info["features"].update(more))
    message, offer = question("set", *given)
    assert "the camera observation.images.left" in message
    assert set(given[1:]) <= set(offer)
    store = imported("set", *offer)
    assert set(store.spaces.observation.parts) == {"state", "images.top"}
    assert "Depth maps are not read: observation.depth." in store.provenance.notes


def test_a_long_episode_is_not_held_in_memory():
    def peak(folder):
        tracemalloc.start()
        imported(folder)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    short, long = (filmed(lengths=[n], folder=f"set{n}") for n in (150, 400))
    imported(short)  # loads the libraries
    assert peak(long) - peak(short) < 250 * 48 * 96 * 3 / 5


@pytest.mark.parametrize("version", [2, 3])
def test_several_tasks_are_observed_by_their_text(version):
    store = imported(filmed(version, None, tasks=(0, 1)))
    space = store.spaces.observation.parts["task"]
    texts = [space.choice(episode.observations["task"][0]) for episode in store]
    assert texts == [TASKS[n % 2] for n in range(len(LENGTHS))]
    assert space.n == 2
    earlier = imported("set", "observation=state,task_index", "choices=task_index")
    assert str(earlier.spaces.observation) == "Dict(state: vector (2,), task_index: Discrete(2))"


def test_joined_sets_keep_each_task_though_they_number_them_differently():
    one = imported(filmed(2, None, [2, 2], (0, 1), "a/set"))
    folder = filmed(2, None, [3, 3], (0, 1), "b/set")
    lines = '{"task_index": 0, "task": "open the drawer"}\n{"task_index": 1, "task": "wave"}\n'
    Path(folder, "meta/tasks.jsonl").write_text(lines)
    store = joined([one, imported(folder)])
    space = store.spaces.observation.parts["task"]
    texts = [space.choice(episode.observations["task"][0]) for episode in store]
    assert texts == [*TASKS[:2], "open the drawer", "wave"]
    assert not store.provenance.columns.tasks
    assert_in_step(store)


@pytest.mark.parametrize(("old", "new"), [((480, 640), (72, 96)), ((97, 101), (92, 96))])
def test_shrinking_averages_areas_as_opencv_does(old, new):
    frames = np.random.default_rng(0).integers(256, size=(2, *old, 3), dtype=np.uint8)
    expected = [cv2.resize(x * 1.0, new[::-1], interpolation=cv2.INTER_AREA) for x in frames]
    assert_allclose(shrunk := shrink(frames, new), expected, atol=1, rtol=0)
    assert abs((shrunk - expected).mean()) < 0.1
    assert_equal(shrink(torch.from_numpy(frames), new, torch).numpy(), shrunk, strict=True)


def test_frames_that_stay_on_disk_make_the_same_batches(monkeypatch):
    store = imported(filmed(3, None))
    monkeypatch.setattr(observations, "SMALL_IMAGE_BYTES", 0)
    monkeypatch.setattr(observations.limits, "memory", lambda: 10_000)
    with pytest.raises(dt_cnt.UserError, match="more than this run's memory"):
        Windows(store, on_disk=False)
    batch = Windows(store, 3, [1, 3]).gather([0, 1])
    frames = batch.states["images.top"].numpy()
    assert numbers_in(frames[1]) == [20, 21, 22]
    assert (numbers_in(frames[0, :1]), frames[0, 1:].max()) == ([7], 0)
