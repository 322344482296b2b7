import json
import multiprocessing
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from dt_cnt import open_store
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.episode import Episode
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions
from dt_cnt.data.writer import save_episodes
from dt_cnt.envs.atari import builtin, replayer
from dt_cnt.envs.atari.builtin import Recorder, record_builtin, scripted_episodes
from dt_cnt.envs.atari.emulator import AtariEnv, ReseedableEnv
from dt_cnt.envs.atari.players import EPSILONS
from tests.helpers import ROOT, assert_same_episodes


@pytest.fixture(scope="module", params=["Asterix", "Breakout", "Pong", "Qbert", "Seaquest"])
def store(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "x.h5"
    if request.param == "Asterix":
        return import_path(request.getfixturevalue("real_sample"), ReadOptions(), out=path)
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
    starts = (Episode(e.frames[:600], e.actions[:600], e.rewards[:600], False) for e in store)
    return save_episodes(Path("changed.h5"), map(change, starts), provenance).path


def test_true_data_passes(store, verdict):
    found = verdict(rewritten(store, origin={}), 600)  # so that it is searched
    assert found["status"] == "passed"
    assert found["steps_verified"] >= np.minimum(store.lengths, 600).sum()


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


@pytest.mark.parametrize("game", EPSILONS)
def test_our_own_recordings_pass_whole_with_no_search(game, verdict, monkeypatch):
    monkeypatch.setattr(replayer, "PATIENCE", 0)
    monkeypatch.setitem(EPSILONS, game, (1.0,))
    store = record_builtin(Path("x.h5"), game, 1100 if game == "Pong" else 700, 0)
    found = verdict(store.path)
    assert (len(store) > 1, found["status"]) == (True, "passed")
    assert found["steps_verified"] == len(store.actions)


def test_a_released_recording_verifies(cli):
    path = ROOT / "tests/released/recording-1.h5"
    found = json.loads(cli("prepare-data", "verify", path, "--max-steps=200", "--json")[1])
    assert (found["status"], found["episodes_verified"]) == ("passed", 3)


@pytest.mark.parametrize("game", EPSILONS)
def test_a_recording_is_the_same_on_any_number_of_cores(game, monkeypatch):
    monkeypatch.setitem(EPSILONS, game, (0.9, 1.0))
    monkeypatch.setattr(builtin, "Emulation", lambda: Emulation(max_steps=150))
    one, three = (list(scripted_episodes(Recorder(game, 5), 700, n)) for n in (1, 3))
    assert_same_episodes(one, three)
    assert len({episode.actions.tobytes() for episode in one}) == len(one) > 3
    assert not multiprocessing.active_children()


def test_an_action_sticks_for_each_further_frame_one_time_in_four(monkeypatch):
    env = ReseedableEnv("Breakout", Emulation())
    monkeypatch.setattr(AtariEnv, "advance", lambda _, taken: taken)
    stuck = np.mean([np.not_equal(env.advance([a] * 4), a) for a in range(1, 20_000)], axis=0)
    assert stuck == pytest.approx(0.25 ** np.arange(1, 5), abs=0.008)


def test_the_best_rung_of_the_built_in_data_plays_well(store):
    if store.source == "scripted":
        assert store.origins[0] == 0
        assert (
            store.returns[0]
            >= {"Breakout": 40, "Pong": 10, "Qbert": 10_000, "Seaquest": 2000}[store.game]
        )
    else:
        assert open_store(store.path).returns.max() == 40
