import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dt_cnt.models import encoders
from dt_cnt.models.encoders import FrameEncoder


@pytest.mark.parametrize("edit", [{"padding": 2}, {"padding": 2, "padding_mode": "reflect"}])
def test_an_edit_to_the_first_layer_is_followed(edit):
    torch.manual_seed(0)
    encoder = FrameEncoder((8, 8, 8), 8, False)
    encoder.conv1 = nn.Conv2d(4, 8, 8, 4, **edit)
    stacks = torch.randint(256, (1, 4, 84, 84), dtype=torch.uint8).repeat(20, 1, 1, 1)
    x = stacks / 255
    for conv in (encoder.conv1, encoder.conv2, encoder.conv3):
        x = conv(x).relu()
    assert_close(encoder(stacks), encoder.linear(x.permute(0, 2, 3, 1).flatten(1)))


@pytest.mark.parametrize("part", [1, 13])
def test_a_screen_that_changes_everywhere_is_convolved_in_parts(part, monkeypatch):
    torch.manual_seed(0)
    encoder = FrameEncoder((8, 8, 8), 8, False)
    stacks = torch.randint(256, (5, 6, 4, 84, 84), dtype=torch.uint8)
    expected = encoder(stacks)
    monkeypatch.setattr(encoders, "STACKS_AT_A_TIME", part)
    assert_close(encoder(stacks), expected)
