import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.nn.fast import accelerate
from dt_cnt.nn.fast.mish import mish
from dt_cnt.nn.transformer import Block, Layout

pytestmark = pytest.mark.usefixtures("kernels")


def values(*shape):
    torch.manual_seed(0)
    return (5 * torch.randn(shape or (3, 7, 29, 61))).requires_grad_()


def assert_same(x, loss):
    found = []
    for function, given in ((mish, x), (F.mish, x.double())):
        out = function(given)
        assert ("Compiled" in type(out.grad_fn).__name__) == (function is mish)
        found.append([out.float(), torch.autograd.grad(loss(out), given)[0].float()])
    assert_close(*found, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_values_and_slopes_over_the_whole_range():
    far = torch.tensor([30, 88, 89, 104, 1e4, 3e38])
    x = torch.cat([torch.linspace(-25, 25, 20_001), far, -far, torch.tensor([torch.nan])])
    assert_same(x.requires_grad_(), torch.sum)


LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: torch.cat([x, x], -1)[..., ::2],
    lambda x: x[:1].expand_as(x),
]


@pytest.mark.parametrize("of_gradient", LAYOUTS)
@pytest.mark.parametrize("of_input", LAYOUTS)
def test_any_layout(of_input, of_gradient):
    x = of_input(values())
    direction = of_gradient(torch.randn(x.shape))
    out = mish(x)
    assert "Compiled" in type(out.grad_fn).__name__
    assert_close(out, F.mish(x))
    assert_close(*(torch.autograd.grad(y, x, direction) for y in (out, F.mish(x))))


def test_a_gradient_without_memory():
    assert_same(values(), lambda out: out.sgn().sum())


def test_a_gradient_whose_sign_is_not_in_its_memory():
    x = values()
    direction = torch.complex(x, x).detach().conj().imag
    assert direction.is_neg()
    assert_close(*(torch.autograd.grad(f(x), x, direction) for f in (mish, F.mish)))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_other_ways_to_differentiate():
    def ways(function):
        x = values(2, 20_000)
        [slope] = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.detach()))).tangent
        many = torch.autograd.grad(function(x), x, torch.stack([x, -x]), is_grads_batched=True)
        each = torch.func.vmap(torch.func.grad(lambda row: function(row).sum()))(x)
        return torch.autograd.grad(slope.sum(), x), tangent, many, each

    assert_close(ways(mish), ways(F.mish))


def test_layers_and_blocks_use_it_unless_they_work_in_place():
    block = Block(Layout(8, 1, 1, 8, 0.0, activation=F.mish), 0)
    model = nn.ModuleList([nn.Mish(), nn.Mish(inplace=True), block])
    accelerate(model)
    x = values() * 1
    assert all("Compiled" in type(f(x).grad_fn).__name__ for f in (model[0], block.activation))
    assert model[1](x) is x
