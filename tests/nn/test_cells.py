import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dt_cnt.nn.encoders import FrameEncoder
from dt_cnt.nn.fast import cells, frames


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("scaling", [(False, False), (True, False), (True, True)])
def test_outputs_and_gradients_equal_the_plain_convolutions(scaling, offset):
    torch.manual_seed(0)
    encoder = FrameEncoder((3, 4, 5), 8, *scaling)
    for buffer in encoder.buffers():
        buffer.uniform_(10, 100)
    assert cells.agrees(encoder)
    pixels = torch.randint(256, (2, 6, 84, 88), dtype=torch.uint8)[..., offset : offset + 84]
    stacks, weights = pixels.unfold(1, 4, 1).movedim(-1, 2), list(encoder.double().parameters())[:6]
    outputs = cells._by_cells(encoder, stacks), encoder.convolve(stacks)
    assert_close(*[(out, *torch.autograd.grad(out.square().sum(), weights)) for out in outputs])


@pytest.mark.parametrize("dead", [False, True])
@pytest.mark.parametrize("first", [{"stride": 3}, {"padding": 2}, {"kernel_size": 6}])
def test_another_first_layer_is_left_as_it_is(first, dead):
    torch.manual_seed(0)
    encoder = FrameEncoder((8, 8, 8), 8, False)
    encoder.conv1 = nn.Conv2d(4, 8, **{"kernel_size": 8, "stride": 4} | first)
    encoder.conv2.bias.data -= 100 * dead
    assert not cells.agrees(encoder)
    assert not frames.agrees(encoder)
