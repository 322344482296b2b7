import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dt_cnt

LAYERS = {
    "batch": (lambda size: dt_cnt.ConditionalBatchNorm(4, size), lambda: nn.BatchNorm2d(4)),
    "group": (lambda size: dt_cnt.ConditionalGroupNorm(2, 4, size), lambda: nn.GroupNorm(2, 4)),
    "none": (lambda size: dt_cnt.ConditionalScaleShift(4, size), nn.Identity),
}


@pytest.mark.parametrize("size", [0, 6])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_conditional_layer_is_torchs_norm_then_a_scale_and_a_shift(kind, size):
    torch.manual_seed(0)
    ours, plain = LAYERS[kind][0](size), LAYERS[kind][1]()
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    for training in (True, True, False):  # the last uses the running statistics
        x, e = 3 * torch.randn(4, 4, 4, 4) + 1, torch.randn(4, size)
        change = e @ ours.modulation.weight.T if size else torch.zeros(4, 8)
        scale, shift = ours.weight + change[:, :4], ours.bias + change[:, 4:]
        expected = plain.train(training)(x) * scale[..., None, None] + shift[..., None, None]
        assert_close(ours.train(training)(x, e), expected, atol=1e-5, rtol=1e-5)
