"""What the benchmark reports. No test looks at how long anything takes."""

import json
import sys

import pytest

from dt_cnt_benchmarks import contenders, images, others
from dt_cnt_benchmarks import timing as benchmark
from tests.helpers import TINY, as_flags


@pytest.fixture
def small(monkeypatch, store_path):
    monkeypatch.setitem(images.RESNET18, "model.channels", 2)
    monkeypatch.setitem(images.RESNET18, "train.batch_size", 4)
    monkeypatch.setitem(images.NARROW_RESNET9, "train.batch_size", 4)
    monkeypatch.setattr(contenders, "PLAY_STEPS", 2)
    monkeypatch.setattr(contenders, "GAMES", 2)
    monkeypatch.setattr(contenders, "MATRIX_SIDE", 16)
    monkeypatch.setattr(others, "REPEATS", 1)
    monkeypatch.setattr("dt_cnt.settings.rl.SAMPLE_STEPS", 2)
    return "benchmark", "--data", store_path, "--rounds=1", *as_flags(TINY)


@pytest.mark.long
def test_without_d3rlpy_it_says_so_and_runs_the_rest(small, cli):
    code, out, _ = cli(*small, "--json")
    figures = json.loads(out)
    assert code == 0
    assert list(figures["ratios"]) == [name for name in benchmark.RATIOS if "d3rlpy" not in name]
    assert "d3rlpy was not timed" in benchmark.format_figures(figures)


def test_a_python_without_d3rlpy_is_named(small, refused):
    assert "No module named 'd3rlpy'" in refused(*small, "--d3rlpy", sys.executable)


def test_ratios_are_taken_within_each_round():
    ours = ["CNT update", "baseline update", "play"]
    seconds = dict.fromkeys(ours, (1, 10, 2)) | {"d3rlpy update": [3, 20, 8]}
    figures = benchmark.summarise(seconds, 0)
    assert figures["ratios"]["update, times as fast as d3rlpy"] == {"median": 3, "min": 2, "max": 4}
    assert figures["rates"]["play, steps a second"] == {"median": 150, "min": 30, "max": 300}
