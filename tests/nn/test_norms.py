import copy

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.cnt.norms import ConditionalBatchNorm
from dt_cnt.nn.fast import accelerate, compiled


def layer(channels):
    torch.manual_seed(0)
    norm = ConditionalBatchNorm(channels, 5).double()
    for weight in norm.parameters():
        weight.data.normal_()
    return norm


def images(*shape):
    x = 3 + 2 * torch.randn(shape, dtype=torch.float64)
    return x.contiguous(memory_format=torch.channels_last).requires_grad_()


def is_fused(out):
    return "Fused" in out.grad_fn.name()


@pytest.mark.parametrize(
    "shape", [(3, 64, 24, 22), (3, 5, 50, 40), (1, 1, 200, 170), (2, 40_000, 1, 1)]
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_outputs_gradients_and_statistics_equal_the_plain_layers(shape, layout):
    plain = layer(shape[1])
    fast = copy.deepcopy(plain)
    accelerate(fast)
    x, e = images(*shape), torch.randn(shape[0], 5, dtype=torch.float64, requires_grad=True)
    direction = torch.randn(shape, dtype=torch.float64).contiguous(memory_format=layout)
    found = []
    for norm in (fast, plain):
        out = norm(x, e)
        assert is_fused(out) == (norm is fast)
        gradients = torch.autograd.grad(out, [x, e, *norm.parameters()], direction)
        found.append([out, *gradients, *norm.buffers(), norm.eval()(x, e)])
    assert_close(*found)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("shape", [(3, 64, 24, 22), (1, 67, 13, 11), (5, 9000, 1, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_compiled_backward_pass_equals_the_plain_one(monkeypatch, shape, layout):
    plain, calls, call = layer(shape[1]), [], compiled.call
    fast = copy.deepcopy(plain).float()
    accelerate(fast)
    monkeypatch.setattr(compiled, "call", lambda *args: calls.append(call(*args)))
    x, e = images(*shape), torch.randn(shape[0], 5, dtype=torch.float64, requires_grad=True)
    direction = torch.randn(shape).contiguous(memory_format=layout)
    found, expected = (
        torch.autograd.grad(out, [x, e, *norm.parameters()], direction)
        for norm, out in ((fast, fast(x.float(), e.float())), (plain, plain(x, e)))
    )
    assert len(calls) == 2
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < 2e-5 * b.norm()


def test_float32_rounds_as_little_as_the_plain_layer_on_inputs_far_from_zero():
    torch.manual_seed(0)
    plain = ConditionalBatchNorm(64, 1024).double()
    plain.modulation.weight.data.normal_(std=0.02)
    fast = copy.deepcopy(plain).float()
    accelerate(fast)
    x, e, direction = 50 + images(40, 64, 16, 16), torch.randn(40, 1024), images(40, 64, 16, 16)

    def passed(norm, kind):
        inputs = [part.to(kind).requires_grad_() for part in (x, e)]
        out = norm(*inputs)
        return out, *torch.autograd.grad(out, [*inputs, *norm.parameters()], direction.to(kind))

    passes = passed(fast, torch.float32), passed(plain, torch.float64)
    for found, exact, usual in zip(*passes, passed(plain.float(), torch.float32), strict=True):
        assert (found - exact).norm() < 2 * (usual - exact).norm() + 1e-6 * exact.norm()


def test_a_penalty_on_gradients_trains_as_with_the_plain_layer():
    plain = layer(64)
    fast = copy.deepcopy(plain)
    accelerate(fast)
    x, e, found = images(3, 64, 24, 22), torch.randn(3, 5, dtype=torch.float64), []
    for norm in (fast, plain):
        out = norm(x, e)
        assert is_fused(out) == (norm is fast)
        [slope] = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().mean(), [x, *norm.parameters()]))
    assert_close(*found)


def test_an_edited_layer_is_left_as_it_is(monkeypatch):
    def with_more_momentum(self, x, weight, bias):
        return F.batch_norm(x, self.running_mean, self.running_var, weight, bias, True, 0.5)

    monkeypatch.setattr(ConditionalBatchNorm, "_normalise", with_more_momentum)
    norm, x = layer(64), images(3, 64, 24, 22)
    accelerate(norm)
    norm(x, torch.zeros(3, 5, dtype=torch.float64))
    assert_close(norm.running_mean, x.mean((0, 2, 3)) / 2)


def test_accelerating_draws_no_random_numbers_and_changes_no_weight():
    norm = layer(8)
    before = copy.deepcopy(norm.state_dict()), torch.get_rng_state()
    accelerate(norm)
    assert_close((norm.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
