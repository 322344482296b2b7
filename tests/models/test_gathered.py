import copy

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.models.encoders import FrameEncoder
from dt_cnt.models.fast import gathered, linear


@pytest.fixture(autouse=True, params=["torch", "oneDNN"])
def _in_small_parts(monkeypatch, request):
    monkeypatch.setattr(gathered, "FIELDS_AT_A_TIME", 64)
    monkeypatch.setattr(gathered, "MIN_VALUES", 0)
    monkeypatch.setattr(linear, "WORTHWHILE", request.param == "oneDNN")
    torch.manual_seed(0)


def plain(x, sources, weight, bias):
    return F.linear(x[sources].flatten(1), weight, bias)


def inputs(fields=150):
    x, weight, bias = (torch.randn(s, requires_grad=True) for s in ((40, 6), (5, 9 * 6), (5,)))
    return x, torch.randint(40, (fields, 9)), weight, bias


@pytest.mark.parametrize("fields", [1, 64, 150])
@pytest.mark.parametrize("biased", [False, True])
def test_it_is_the_plain_layer_to_the_second_derivative(fields, biased):
    x, sources, weight, bias = inputs(fields)
    leaves = [x, weight, bias][: 2 + biased]

    def results(layer):
        out = layer(x, sources, weight / 9, bias if biased else None).relu_()
        first = torch.autograd.grad(out.square().mean(), leaves, retain_graph=True)
        again = torch.autograd.grad(out.square().mean(), leaves, create_graph=True)
        return out, first, torch.autograd.grad(sum(g.square().sum() for g in again), leaves)

    assert_close(results(gathered.layer), results(plain), atol=1e-5, rtol=1e-4)


def test_other_types_and_transforms_get_what_torch_gives():
    x, sources, weight, bias = inputs(70)

    def results(layer):
        def of(x):
            return layer(x, sources, weight.to(x.dtype), bias.to(x.dtype))

        with torch.autocast("cpu", torch.bfloat16):
            halved = of(x)
        return halved, of(x.double()), torch.func.jacrev(of)(x)

    assert_close(results(gathered.layer), results(plain), atol=1e-5, rtol=1e-4)


def held_for_backward(function, *inputs):
    """Return the bytes that a call leaves in autograd's graph."""
    held = {}

    def count(x):
        held[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        function(*inputs)
    return sum(storage.nbytes() for storage in held.values())


def test_the_fields_are_not_held():
    x, sources, weight, _ = given = inputs()
    assert held_for_backward(gathered.layer, *given) == x.nbytes + sources.nbytes + weight.nbytes


@pytest.mark.parametrize("changed", [None, "conv1", "conv2", "mean_frame", "spread_frame"])
def test_an_encoder_in_parts_equals_torchs_convolutions_whatever_it_learns(changed):
    encoder = FrameEncoder((8, 8, 8), 8, standardise=True, by_pixel=True)
    encoder.mean_frame.uniform_(0, 100)
    encoder.spread_frame.uniform_(20, 40)
    plain = copy.deepcopy(encoder)
    plain.fast = False
    states = torch.randint(100, (1, 1, 4, 84, 84), dtype=torch.uint8).repeat(2, 9, 1, 1, 1)
    states[:, 3::2, 1, 40:43, 17] = 255

    def results(one):
        if changed:
            getattr(one, changed).requires_grad_(changed.endswith("frame"))
        learned = [x for x in (*one.parameters(), *one.buffers()) if x.requires_grad]
        out = one(states)
        if changed is None:
            one.mean_frame += 50  # as a running mean would, before the backward pass
        return out, torch.autograd.grad(out.square().sum(), learned)

    assert_close(results(encoder), results(plain), atol=1e-4, rtol=1e-3)
