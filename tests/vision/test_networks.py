import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.vision.networks import Shortcut


@pytest.mark.parametrize("channels", [2, 4, 7, 8])
@pytest.mark.parametrize("side", [7, 16])
def test_a_shortcut_is_a_strided_convolution(channels, side):
    torch.manual_seed(0)
    layer = Shortcut(channels, 2 * channels, 1, 2, bias=False)
    x = torch.randn(100, channels, side, side).contiguous(memory_format=torch.channels_last)
    inputs = x.requires_grad_(), layer.weight
    ours, plain = layer(x), F.conv2d(x.double(), layer.weight.double(), stride=2).float()
    assert_close(ours, plain)
    gradients = [torch.autograd.grad(out.square().mean(), inputs) for out in (ours, plain)]
    assert_close(*gradients)
