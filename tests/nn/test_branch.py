import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.nn.fast import accelerate, branch

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(branch, "MIN_ROWS", 1)


def pair(inputs=6, width=64):
    """The reference is the plain branch in float64."""
    torch.manual_seed(0)
    embedding = HintEmbedding(inputs, width)
    plain = copy.deepcopy(embedding.target).double()
    accelerate(embedding)
    return embedding.target, plain


def given(model, rows=(5, 21)):
    weight = model[0].weight
    x = torch.randn(weight.shape[1], *rows, generator=torch.Generator().manual_seed(1))
    return 10 * x.movedim(0, -1).to(weight.dtype)


def passed(model, *rows, loss=lambda out: out.sin().sum()):
    out = model(given(model, *rows))
    return out, *torch.autograd.grad(loss(out), [w for w in model.parameters() if w.requires_grad])


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        assert (a - b).norm() <= 1e-5 * b.norm()


def is_compiled(model):
    return type(model(given(model)).grad_fn) is branch._Compiled._backward_cls


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("rows", [(), (7,), (13, 29)])
@pytest.mark.parametrize("sizes", [(1, 64), (18, 64), (64, 64), (256, 256)])
def test_outputs_and_gradients_equal_the_plain_ones_and_repeat_exactly(sizes, rows):
    fast, plain = pair(*sizes)
    assert is_compiled(fast)
    assert_same(passed(fast, rows), passed(plain, rows))
    assert_close(passed(fast, rows), passed(copy.deepcopy(fast), rows), rtol=0, atol=0)


@pytest.mark.usefixtures("other_vectors")
def test_the_kernel_of_other_processors():
    fast, plain = pair(18, 128)
    assert is_compiled(fast)
    assert_same(passed(fast), passed(plain))


@pytest.mark.parametrize(
    "loss",
    [torch.sum, lambda out: out.sgn().sum(), lambda out: out.mT.contiguous().cumsum(1).sum()],
)
def test_gradients_of_any_layout(loss):
    assert_same(*(passed(model, loss=loss) for model in pair()))


def test_a_penalty_on_gradients():
    def penalised(model):
        def loss(out):
            slopes = torch.autograd.grad(out.sin().sum(), [*model.parameters()], create_graph=True)
            return sum(slope.square().sum() for slope in slopes)

        return passed(model, loss=loss)

    assert_same(*map(penalised, pair()))


def test_the_hint_gets_a_gradient_if_it_asks_for_one():
    def slope(model):
        x = given(model).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)

    assert_same(*map(slope, pair()))


@pytest.mark.parametrize("sizes", [(6, 48), (6, 320), (257, 64)])
def test_other_sizes_take_the_usual_way(sizes):
    fast, plain = pair(*sizes)
    assert not is_compiled(fast)
    assert_same(passed(fast), passed(plain))


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_it_takes_the_usual_way():
    fast, plain = pair()
    assert not is_compiled(fast)
    assert_same(passed(fast), passed(plain))


def test_a_hint_of_the_wrong_size_gets_the_plain_layers_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pair()[0](torch.randn(4, 12))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
        lambda model: parametrizations.weight_norm(model[2]),
        lambda model: model[1].register_forward_hook(lambda *given: -given[2]),
        lambda model: model[2].register_full_backward_pre_hook(lambda _, slopes: (2 * slopes[0],)),
        lambda model: model.__setitem__(1, nn.Tanh()),
        lambda model: model.append(nn.Tanh()),
        lambda model: setattr(model[3], "forward", torch.tanh),
        lambda model: setattr(model[0], "bias", None),
        lambda model: model[0].requires_grad_(False),
        lambda model: model.double(),
    ],
)
def test_later_changes_to_a_layer_are_followed(change):
    fast, plain = pair()
    change(fast)
    change(plain)
    assert_same(passed(fast), passed(plain))
