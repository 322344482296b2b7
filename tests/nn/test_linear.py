import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.nn.encoders import FrameEncoder
from dt_cnt.nn.fast import accelerate, linear


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr(linear, "WORTHWHILE", True)
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)
    torch.manual_seed(0)


def assert_same_function(found, expected, inputs):
    assert_close(found, expected, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(found)
    ours, theirs = (torch.autograd.grad(y, inputs, direction) for y in (found, expected))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("rows", [slice(None), slice(1, None, 3)])
def test_the_convolution_equals_the_matrix_product(rows):
    shapes = (4, 9, 16), (24, 16), (24,)
    x, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, expected = (f(x[:, rows], weight, bias) for f in (linear.linear, F.linear))
    assert_same_function(found, expected, inputs)


def test_padding_the_changed_places_changes_no_feature_and_no_gradient():
    encoder = FrameEncoder((8, 64, 8), 8, standardise=True)
    states = torch.randint(0, 100, (1, 1, 4, 84, 84), dtype=torch.uint8).repeat(2, 9, 1, 1, 1)
    states[:, 3::2, 1, 40:43, 17] = 255
    accelerate(encoder)
    one_by_one = torch.stack([encoder(stack) for stack in states.flatten(0, 1)])
    assert_same_function(encoder(states).flatten(0, 1), one_by_one, list(encoder.parameters()))
