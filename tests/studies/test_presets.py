"""Each Atari preset is still the one that the published results were measured with.

After retuning a preset, remove its runs from the results file, and run its study again.
"""

import pytest

from dt_cnt import config
from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.studies.results import read_results
from dt_cnt.training.resolver import apply_preset
from tests.helpers import ROOT


@pytest.mark.parametrize(
    "study", ["atari-quick", "atari-replay", "atari-critic", "atari-baselines"]
)
def test_the_presets_are_those_that_were_measured(study):
    runs = read_results(ROOT / f"results/{study}.jsonl").values()
    assert runs
    for run in runs:
        measured = config.flatten(run["config"]["settings"])
        for key in "allow_unused", "data.kept_in", "train.validate_every":
            measured.pop(key, None)  # a study may set these, and they change no result
        user = {
            key: measured[key]
            for key in [*run["config"]["chosen"], "data.recording"]
            if key in measured
        }
        settings, _ = apply_preset(AtariSettings, "quick", user)
        today = config.flatten(settings.model_dump(mode="json"))
        today = {key: x for key, x in today.items() if x is not None and key in measured}
        assert today == {key: measured[key] for key in today}, run["run"]
