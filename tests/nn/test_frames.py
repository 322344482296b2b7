import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dt_cnt.nn.encoders import FrameEncoder
from dt_cnt.nn.fast import accelerate, frames


@pytest.mark.parametrize("dead", [False, True])
@pytest.mark.parametrize("edit", [{"padding": 2}, {"padding": 2, "padding_mode": "reflect"}])
def test_an_edit_to_the_first_layer_is_followed_even_if_it_shows_only_later(edit, dead):
    torch.manual_seed(0)
    encoder = FrameEncoder((8, 8, 8), 8, False)
    assert frames.agrees(encoder)
    encoder.conv1 = nn.Conv2d(4, 8, 8, 4, **edit)
    encoder.conv2.bias.data -= 100 * dead
    accelerate(encoder)
    encoder.conv2.bias.data.zero_()
    stacks = torch.randint(256, (1, 4, 84, 84), dtype=torch.uint8).repeat(20, 1, 1, 1)
    x = stacks / 255
    for conv in (encoder.conv1, encoder.conv2, encoder.conv3):
        x = conv(x).relu()
    assert_close(encoder(stacks), encoder.linear(x.permute(0, 2, 3, 1).flatten(1)))


@pytest.mark.parametrize("part", [1, 13, 256])
def test_a_screen_that_changes_everywhere_is_convolved_in_parts(part, monkeypatch):
    monkeypatch.setattr(frames, "PART", part)
    torch.manual_seed(0)
    encoder = FrameEncoder((8, 8, 8), 8, False)
    stacks = torch.randint(256, (5, 6, 4, 84, 84), dtype=torch.uint8)
    expected = encoder(stacks)
    accelerate(encoder)
    assert "convolve" in vars(encoder)
    assert_close(encoder(stacks), expected)
