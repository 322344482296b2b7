import numpy as np
import pytest
import torch

from dt_cnt.data.atari import lines
from dt_cnt.data.observations import WORST_FRAME_BYTES


def frames_of(kinds, count):
    """Frames whose lines are drawn from so many different ones, some of which end in zeros."""
    rng = np.random.default_rng(0)
    every = rng.integers(256, size=(kinds, 84), dtype=np.uint8)
    every[::2, 40:] = 0
    return every[rng.integers(kinds, size=(count, 84))]


@pytest.mark.parametrize("remembered", [1, 50, lines.MAX_CACHED_LINES])
@pytest.mark.parametrize("kinds", [3, 200, 500_000])
def test_every_frame_reads_back_however_many_lines_are_remembered(kinds, remembered, monkeypatch):
    monkeypatch.setattr(lines, "MAX_CACHED_LINES", remembered)
    frames = frames_of(kinds, 900)
    table = lines.LineTable(np.split(frames, [1, 850]), 900)
    found = table[torch.arange(901)]
    np.testing.assert_array_equal(found[:-1], frames)
    assert not found[-1].any()
    assert table.nbytes < 900 * WORST_FRAME_BYTES


def test_a_line_is_held_once_for_all_episodes():
    table = lines.LineTable(np.split(frames_of(200, 900), 30), 900)
    assert len(table.lines) == 200 + 1  # and the black one
