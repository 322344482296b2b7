"""Each Atari preset is the one that was measured, and that one learned.

After retuning a preset, remove its runs from the results file, and run its study again.
"""

import pytest

from dt_cnt import config
from dt_cnt.algos.registry import CLASSES
from dt_cnt.studies.results import read_results
from dt_cnt.training.atari import settings as atari
from tests.helpers import ROOT

STUDIES = "quickstart", "atari-critic", "atari-baselines"
RANDOM_BREAKOUT = 1.4


@pytest.fixture(scope="module")
def runs():
    return [x for name in STUDIES for x in read_results(ROOT / f"results/{name}.jsonl").values()]


def test_the_presets_are_those_that_were_measured(runs):
    for run in runs:
        was = config.flatten(run["config"]["settings"])
        chosen = {key: was[key] for key in [*run["config"]["chosen"], "data.recording"]}
        now = config.flatten(atari.resolve(was["game"], "quick", chosen).model_dump(mode="json"))
        set_today = {key: x for key, x in now.items() if x is not None and key in was}
        assert set_today == {key: was[key] for key in set_today}, run["run"]


def test_every_algorithm_with_discrete_actions_is_far_above_chance_in_breakout(runs):
    results = [run["result"] for run in runs if run["result"]["game"] == "Breakout"]
    assert min(result["targets"][0]["mean"] for result in results) > 5 * RANDOM_BREAKOUT
    # bc has dt's preset, and fqi reads no images.
    stock = {name for name, algorithm in CLASSES.items() if "discrete" in algorithm.actions}
    assert {result["policy"] for result in results} == stock - {
        "bc",
        "fqi",
        "chunked-bc",
        "chunked-dt",
    }
