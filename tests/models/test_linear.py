import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.models.encoders import FrameEncoder
from dt_cnt.models.fast import linear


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
@pytest.mark.parametrize("outputs", [8, 24])
@pytest.mark.parametrize("learned", ["xwb", "xw", "wb", "x"])
def test_it_equals_the_matrix_product(rows, outputs, learned):
    shapes = {"x": (4, 9, 16), "w": (outputs, 16), "b": (outputs,)}
    x, weight, bias = (torch.randn(s, requires_grad=name in learned) for name, s in shapes.items())
    inputs = x[:, rows], weight, bias if "b" in learned else None
    found, expected = (f(*inputs).relu_() for f in (linear.linear, F.linear))
    assert_same_function(found, expected, [t for t in (x, weight, bias) if t.requires_grad])


def test_a_gradient_can_be_differentiated():
    x, weight = inputs = [torch.randn(s, requires_grad=True) for s in ((9, 16), (8, 16))]

    def gradients(f):
        found = torch.autograd.grad(f(x, weight).tanh().sum(), inputs, create_graph=True)
        return torch.cat(found)

    assert_same_function(gradients(linear.linear), gradients(F.linear), inputs)


def test_other_types_and_function_transforms_get_what_torch_gives():
    x, weight = torch.randn(3, 9, 16), torch.randn(8, 16)

    def results(f):
        with torch.autocast("cpu", torch.bfloat16):
            halved = f(x, weight)
        each = torch.func.vmap(torch.func.grad(lambda w, x: f(x, w).tanh().sum()), (None, 0))
        return halved, f(x.double(), weight.double()), each(weight, x)

    assert_close(results(linear.linear), results(F.linear))


def test_padding_the_changed_places_changes_no_feature_and_no_gradient():
    encoder = FrameEncoder((8, 64, 8), 8, standardise=True)
    states = torch.randint(0, 100, (1, 1, 4, 84, 84), dtype=torch.uint8).repeat(2, 9, 1, 1, 1)
    states[:, 3::2, 1, 40:43, 17] = 255
    one_by_one = torch.stack([encoder(stack) for stack in states.flatten(0, 1)])
    assert_same_function(encoder(states).flatten(0, 1), one_by_one, list(encoder.parameters()))
