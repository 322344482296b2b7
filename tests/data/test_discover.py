"""Paths and game names, as users type them."""

from pathlib import Path

import pytest

from dt_cnt import UserError, open_store
from dt_cnt.data.atari.games import NUM_ACTIONS, canonical_game, rom_id
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions
from tests.data.writers import dopamine_rows, write_checkpoint, write_dopamine
from tests.helpers import assert_same_episodes, make_episodes

EPISODES = make_episodes([4, 5, 6, 7])


@pytest.mark.parametrize(
    "name", ["breakout", "ALE/Breakout-v5", "BreakoutNoFrameskip-v4", " BREAKOUT"]
)
def test_names_of_one_game(name):
    assert canonical_game(name) == "Breakout"


def test_a_misspelt_game_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean Breakout"):
        canonical_game("Brekout")


def test_every_game_has_a_rom():
    from ale_py import roms

    assert {rom_id(game) for game in NUM_ACTIONS} <= set(roms.get_all_rom_ids())


@pytest.mark.parametrize(
    "below",
    [
        "",
        "Breakout",
        "Breakout/1",
        "Breakout/1/replay_logs",
        "Breakout/1/replay_logs/add_count_ckpt.0.gz",
    ],
)
def test_a_path_too_high_or_too_low(below):
    folder = write_dopamine(Path("my data [1]"), EPISODES)
    (folder / ".DS_Store").write_bytes(b"\0")
    (folder / "._$store$_action_ckpt.7.gz").write_bytes(b"\0")
    assert_same_episodes(import_path(Path("my data [1]", below), ReadOptions()), EPISODES)


def test_games_and_runs_are_told_apart(refused):
    for episode, (game, run) in zip(
        EPISODES, [("Pong", 1), ("Pong", 2), ("Qbert", 1)], strict=False
    ):
        write_dopamine(Path("all"), [episode], game=game, run=run)
    assert "3 data sets" in refused("prepare-data", "import", "all")
    assert "no run 3" in refused("prepare-data", "import", "all", "--game=Pong", "--run=3")
    assert_same_episodes(import_path(Path("all"), ReadOptions("Pong")), EPISODES[:1])
    assert_same_episodes(
        import_path(Path("all"), ReadOptions("Pong", 2), overwrite=True), EPISODES[1:2]
    )


def test_checkpoints_are_in_numeric_order_and_a_range_selects(cli, refused):
    for suffix, episode in zip([1, 2, 10, 11], EPISODES, strict=True):
        write_dopamine(Path("all"), [episode], suffix)
    assert cli("prepare-data", "import", "all", "--checkpoints", "2-10")[0] == 0
    assert open_store("data/Breakout-dqn-replay.h5").origins.tolist() == [2, 10]
    assert "checkpoints 1-11" in refused("prepare-data", "import", "all", "--checkpoints", "20-30")
    assert "a range" in refused("prepare-data", "import", "all", "--checkpoints", "9-2")


def test_wrong_empty_and_nameless_paths(refused):
    assert "does not exist" in refused("prepare-data", "import", "nowhere")
    Path("empty").mkdir()
    Path("empty/loop").symlink_to(Path("empty").absolute())
    assert "holds no Dopamine" in refused("prepare-data", "import", "empty")
    write_checkpoint(Path("a/b/c/d"), dopamine_rows(EPISODES))
    assert "Pass --game" in refused("prepare-data", "import", "a")
    write_checkpoint(Path("Pong"), dopamine_rows(EPISODES)[:5])
    assert "no whole episode" in refused("prepare-data", "import", "Pong")


def test_other_data_is_never_overwritten_unasked(cli, refused):
    write_dopamine(Path("all"), EPISODES)
    command = "prepare-data", "import", "all", "--out", "x.h5"
    assert cli(*command)[0] == cli(*command)[0] == 0
    assert "--overwrite" in refused(*command, "--transitions", 3)
    assert len(open_store("x.h5")) == 4
    assert cli(*command, "--transitions", 3, "--overwrite")[0] == 0
    assert len(open_store("x.h5")) == 1


def test_a_store_is_kept_when_its_source_has_changed(cli, refused):
    command = "prepare-data", "import", "all", "--out", "x.h5"
    write_dopamine(Path("all"), EPISODES)
    assert cli(*command)[0] == 0
    write_dopamine(Path("all"), EPISODES[:1])
    assert "holds other episodes" in refused(*command)
    assert_same_episodes(open_store("x.h5"), EPISODES)
    assert cli(*command, "--overwrite")[0] == 0
    assert_same_episodes(open_store("x.h5"), EPISODES[:1])
