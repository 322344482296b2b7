import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from dt_cnt import open_store
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import Request
from dt_cnt.data.writer import save_episodes
from dt_cnt.envs.atari import replayer
from dt_cnt.envs.atari.builtin import record_builtin


@pytest.fixture(scope="module", params=["Asterix", "Breakout", "Pong", "Qbert", "Seaquest"])
def store(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "x.h5"
    if request.param == "Asterix":
        return import_path(request.getfixturevalue("real_sample"), Request(), out=path)
    return record_builtin(path, request.param, 1, 0)


@pytest.fixture
def verdict(cli):
    def run(path, steps=300):
        code, out, _ = cli("prepare-data", "verify", path, "--json", "--max-steps", steps)
        found = json.loads(out)
        assert code == {"passed": 0, "failed": 1, "not verifiable": 3}[found["status"]]
        return found

    return run


def rewritten(store, change=lambda episode: episode, **claims):
    """A copy with a fingerprint of its own, so that only the emulator can tell."""
    provenance = store.provenance.model_copy(update=claims)
    return save_episodes(Path("changed.h5"), map(change, store), provenance).path


def test_true_data_passes(store, verdict):
    assert store.source != "scripted" or verdict(store.path)["steps_verified"] == len(store.actions)
    found = verdict(rewritten(store, origin={}), 1000)  # so that it is searched
    assert found["status"] == "passed"
    assert found["steps_verified"] >= np.minimum(store.lengths, 1000).sum()


@pytest.mark.parametrize("column", ["rewards", "actions"])
@pytest.mark.parametrize(("shift", "word"), [(1, "late"), (-1, "early")])
def test_a_shift_by_one_step_fails_and_is_named(column, shift, word, store, verdict):
    path = rewritten(store, lambda e: replace(e, **{column: np.roll(getattr(e, column), shift)}))
    found = verdict(path)
    assert (found["status"], found["fingerprint_matches"]) == ("failed", True)
    assert found["mismatch"]["cause"] == f"the {column} are stored one step {word}"


@pytest.mark.parametrize("claims", [{}, {"source": "other"}])
def test_another_games_name_fails(claims, store, verdict):
    found = verdict(rewritten(store, game="Boxing", **claims))
    assert (found["status"], found["mismatch"]["kind"]) == ("failed", "first frame")


only_breakout = pytest.mark.parametrize("store", ["Breakout"], indirect=True)


@only_breakout
def test_one_wrong_pixel_is_located(store, verdict, cli):
    with h5py.File(rewritten(store), "r+") as file:
        file["frames"][61, 40, 40] += 1
    found = verdict("changed.h5")
    assert (found["fingerprint_matches"], found["mismatch"]["step"]) == (False, 60)
    assert "First mismatch at episode 0, step 60" in cli("prepare-data", "verify", "changed.h5")[1]


@only_breakout
def test_actions_that_the_named_game_lacks_fail(store, verdict):
    with h5py.File(rewritten(store), "r+") as file:
        file.attrs["game"] = "Freeway"
    assert "Freeway has actions 0 to 2" in verdict("changed.h5")["problems"][0]


@only_breakout
def test_what_cannot_be_replayed_never_passes(store, verdict, monkeypatch):
    assert verdict(rewritten(store, unreplayable="JPEG"))["status"] == "not verifiable"
    blurred = rewritten(store, lambda e: replace(e, frames=e.frames | 1), source="other")
    assert verdict(blurred)["status"] == "not verifiable"
    monkeypatch.setattr(replayer, "PATIENCE", 1)
    assert verdict(rewritten(store, origin={}))["status"] == "not verifiable"


@pytest.mark.parametrize("store", ["Seaquest"], indirect=True)
def test_our_own_recordings_pass_whole_with_no_search(store, verdict, monkeypatch):
    monkeypatch.setattr(replayer, "PATIENCE", 0)
    longer = record_builtin(Path("x.h5"), store.game, len(store.actions) + 1, 0)
    found = verdict(longer.path)
    assert (len(longer), found["status"]) == (2, "passed")
    assert found["steps_verified"] == len(longer.actions)


def test_the_best_rung_of_the_built_in_data_plays_well(store):
    if store.source == "scripted":
        assert store.origins[0] == 0
        assert (
            store.returns[0]
            >= {"Breakout": 40, "Pong": 10, "Qbert": 10_000, "Seaquest": 2000}[store.game]
        )
    else:
        assert open_store(store.path).returns.max() == 40
