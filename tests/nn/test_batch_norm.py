import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dt_cnt.nn.fast.batch_norm import BatchNorm


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("size", [0, 6])
def test_outputs_gradients_and_statistics_are_those_of_torchs_layer(size, layout):
    torch.manual_seed(0)
    ours, plain = BatchNorm(3, size), nn.BatchNorm2d(3, affine=False).double()
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    # A mean far from 0 would ruin a variance that was taken as E[x²] - E[x]².
    x = (torch.randn(4, 3, 5, 7) + 50).contiguous(memory_format=layout).requires_grad_()
    e, weights = torch.randn(4, size), torch.randn(4, 3, 5, 7)
    change = e @ ours.modulation.weight.T if size else torch.zeros(4, 6)
    scale, shift = ours.weight + change[:, :3], ours.bias + change[:, 3:]
    expected = plain(x.double()).float() * scale[..., None, None] + shift[..., None, None]
    found, inputs = ours(x, e), (x, *ours.parameters())
    assert_close(found, expected, atol=2e-4, rtol=1e-4)
    gradients = (torch.autograd.grad((y * weights).sum(), inputs) for y in (found, expected))
    assert_close(*gradients, atol=2e-4, rtol=1e-4)
    assert_close(ours.running_mean, plain.running_mean.float())
    assert_close(ours.running_var, plain.running_var.float())
