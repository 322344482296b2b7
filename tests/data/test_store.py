import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from dt_cnt import UserError, open_store, write_store
from tests.helpers import assert_same_episodes, make_episodes

EPISODES = make_episodes([5, 140, 3], num_actions=2)


def test_a_plain_hdf5_reader_sees_the_documented_layout():
    write_store("x.h5", EPISODES, game="qbert")
    with h5py.File("x.h5") as file:
        assert (file["frames"].dtype, file["frames"].compression) == (np.uint8, "gzip")
        np.testing.assert_array_equal(file["frames"][5:145], EPISODES[1].frames)
        assert file["episode_ends"][:].tolist() == [5, 145, 148]
        dtypes = [file[name].dtype for name in ("rewards", "episode_ends", "terminated")]
        assert dtypes == [np.float32, np.int64, bool]
        attributes = [
            file.attrs[name] for name in ("format_version", "game", "source", "num_actions")
        ]
        assert attributes == [1, "Qbert", "other", 6]  # the game's six, though only two occur


def test_episodes_may_be_dicts_or_tuples_of_lists():
    first, second, third = EPISODES
    given = [
        {"frames": first.frames, "actions": first.actions, "rewards": first.rewards},
        (list(second.frames), second.actions.tolist(), second.rewards.tolist(), True),
        third,
    ]
    assert_same_episodes(write_store("x.h5", iter(given), game="Pong"), EPISODES)


def test_the_fingerprint_follows_the_content_alone():
    def fingerprint(episode):
        return write_store("x.h5", [episode], game="Pong", overwrite=True).fingerprint

    e = EPISODES[0]
    assert fingerprint(e) == fingerprint(replace(e, origin=3, rewards=e.rewards.astype(int)))
    changes = [{"frames": e.frames ^ 1}, {"actions": 1 - e.actions}, {"rewards": e.rewards + 1}]
    others = [replace(e, **change) for change in [*changes, {"terminated": False}, {}]]
    assert len(set(map(fingerprint, others))) == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"frames": EPISODES[0].frames / 255}, "uint8"),
        ({"frames": EPISODES[0].frames[:4]}, "4 frames"),
        ({"actions": np.full(5, 6)}, "actions 0 to 5"),
        ({"actions": np.full(5, 0.5)}, "whole numbers"),
        ({"rewards": np.full(5, np.nan)}, "finite"),
    ],
)
def test_a_bad_episode_is_named_and_the_old_store_survives(change, cause):
    write_store("x.h5", EPISODES, game="Pong")
    with pytest.raises(UserError, match=f"Episode 1 .*{cause}"):
        write_store(
            "x.h5", [EPISODES[2], replace(EPISODES[0], **change)], game="Pong", overwrite=True
        )
    assert [path.name for path in Path().iterdir()] == ["x.h5"]
    assert_same_episodes(open_store("x.h5"), EPISODES)


def test_an_interrupted_write_leaves_nothing():
    def episodes():
        yield EPISODES[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_store("x.h5", episodes(), game="Pong")
    assert not list(Path().iterdir())


def test_write_store_keeps_an_existing_file():
    Path("x.h5").write_text("mine")
    with pytest.raises(UserError, match="overwrite=True"):
        write_store("x.h5", EPISODES, game="Pong")
    assert Path("x.h5").read_text() == "mine"


DAMAGE = {
    "Upgrade dt-cnt": lambda file: file.attrs.modify("format_version", 99),
    "no dataset 'rewards'": lambda file: file.pop("rewards"),
    "episode_ends": lambda file: file["episode_ends"].write_direct(np.arange(6)),
    "'source'": lambda file: file.attrs.modify("source", "mystery"),
    "claims shape": lambda file: file["frames"].resize(10**7, axis=0),
    "Breakout has 4": lambda file: file.attrs.modify("num_actions", 18),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_store_is_refused_by_name(cause, store_path, refused):
    with h5py.File(shutil.copy(store_path, "x.h5"), "r+") as file:
        DAMAGE[cause](file)
    error = refused("prepare-data", "info", "x.h5")
    assert cause in error
    assert "x.h5" in error


def test_info(cli):
    frames = np.zeros((4, 84, 84), np.uint8)
    episodes = [(frames, [0, 0, 0, 3], [0, 1, 0, 2]), (frames[:1], [3], [10], False)]
    write_store("x.h5", [*episodes, (frames[:3], [0, 0, 1], [0, 0, -1])], game="Breakout")
    info = json.loads(cli("prepare-data", "info", "x.h5", "--json")[1])
    assert (info["transitions"], info["episodes"], info["cut_episodes"]) == (8, 3, 1)
    assert [info["returns"][key] for key in ("min", "median", "max", "mean")] == [-1, 3, 10, 4]
    assert info["action_frequencies"] == [5 / 8, 1 / 8, 0, 2 / 8]
    assert "3 (best)" in cli("prepare-data", "info", "x.h5")[1]  # the 10 is a fragment's
