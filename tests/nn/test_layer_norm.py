import copy
import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dt_cnt.cnt.norms import ConditionalLayerNorm, fold_norms
from dt_cnt.nn.fast import accelerate, layer_norm
from dt_cnt.nn.transformer import Block, Layout, Transformer

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(layer_norm, "MIN_PRODUCTS", 1)


def pair(width=32, size=64):
    """The reference is the plain model in float64."""
    torch.manual_seed(0)
    fast = Transformer(Layout(width, 2, 2, 16, 0.0), size)
    for weight in fast.parameters():
        weight.data.normal_(std=0.1)
    plain = copy.deepcopy(fast).double()
    accelerate(fast)
    return fast, plain


def outputs(model, batch=2, steps=4, tokens=3):
    draws = torch.Generator().manual_seed(1)
    weight = model.norm.modulation.weight
    x = torch.randn(batch, steps * tokens, len(weight) // 2, generator=draws) + 3
    e = torch.randn(weight.shape[1], steps, batch, generator=draws).permute(2, 1, 0)
    x, e = (part.to(weight.dtype).requires_grad_() for part in (x, e))
    return model(x, e, slice(None, None, tokens), e), [x, e, *model.parameters()]


def passed(model, *sizes, loss=lambda out: out.sin().sum()):
    out, leaves = outputs(model, *sizes)
    return out, *torch.autograd.grad(loss(out), leaves)


def assert_same(found, expected):
    rounding = 1e-6 * max(b.norm() for b in expected)  # where the true gradient is zero
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() <= 2e-5 * b.norm() + rounding


def is_compiled(model):
    return "Compiled" in type(outputs(model)[0].grad_fn).__name__


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 1, 5), (1, 7, 2), (13, 29, 3)])
@pytest.mark.parametrize("widths", [(32, 64), (128, 128), (96, 192)])
def test_outputs_and_gradients_equal_the_plain_ones_and_repeat_exactly(widths, sizes):
    fast, plain = pair(*widths)
    assert is_compiled(fast)
    assert_same(passed(fast, *sizes), passed(plain, *sizes))
    assert_close(passed(fast, *sizes), passed(copy.deepcopy(fast), *sizes), rtol=0, atol=0)


@pytest.mark.usefixtures("other_vectors")
def test_the_kernel_of_other_processors():
    fast, plain = pair()
    assert is_compiled(fast)
    assert_same(passed(fast, 13, 29, 3), passed(plain, 13, 29, 3))


@pytest.mark.parametrize(
    "loss",
    [
        lambda out: out.sum(),  # a gradient without strides
        lambda out: out.sgn().sum(),  # and one without memory
        lambda out: out.transpose(0, 2).contiguous().cumsum(0).sin().sum(),
    ],
)
def test_gradients_of_any_layout(loss):
    assert_same(*(passed(model, loss=loss) for model in pair()))


def test_a_penalty_on_gradients():
    found = []
    for model in pair():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            out, leaves = outputs(model)
        [slope] = torch.autograd.grad(out.sin().sum(), leaves[0], create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), leaves))
    assert_same(*found)


def test_passes_that_stop_short_of_the_embedding_leave_nothing_behind():
    def several(model):
        out, [x, e, *_] = outputs(model)
        wanted = [(3, [x]), (5, [e]), (7, [model.norm.bias]), (1, [x, e])]
        for factor, leaves in wanted:
            yield from torch.autograd.grad((factor * out).sin().sum(), leaves, retain_graph=True)

    assert_same(*(list(several(model)) for model in pair()))


def test_the_embeddings_gradient_is_whole_when_some_norms_take_the_other_way(monkeypatch):
    """The last norm's gradient has no memory, and a block reads the embedding itself."""
    usual, seen = Block.forward, []

    def edited(self, x, e, *rest, **more):
        e.register_hook(seen.append)
        return usual(self, x, e, *rest, **more) * e.mean()

    def loss(model):
        kept = []
        model.blocks[1].register_forward_hook(lambda *given: kept.append(given[2]))
        return lambda out: out.sgn().sum() + kept[0].sin().sum()

    monkeypatch.setattr(Block, "forward", edited)
    assert_same(*(passed(model, loss=loss(model)) for model in pair()))
    assert_same(seen[:2], seen[2:])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_batch_of_gradients():
    def many(model):
        out, leaves = outputs(model)
        directions = torch.stack([out.sin(), out.cos()]).detach()
        return torch.autograd.grad(out, leaves, directions, is_grads_batched=True)

    assert_same(*map(many, pair()))


def test_a_diverged_weight_still_shows():
    fast = pair()[0]
    fast.norm.modulation.weight.data[3, 5] = torch.nan
    out = outputs(fast)[0]
    assert out[..., 3].isnan().all()
    assert out[..., 4].isfinite().all()


@pytest.mark.parametrize("widths", [(24, 64), (32, 48), (256, 192)])
def test_other_sizes_take_the_usual_way(widths):
    fast, plain = pair(*widths)
    assert not is_compiled(fast)
    assert_same(passed(fast), passed(plain))


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_it_takes_the_usual_way():
    fast, plain = pair()
    assert not is_compiled(fast)
    assert_same(passed(fast), passed(plain))


def test_tokens_of_the_wrong_shape_get_the_plain_layers_error():
    fast, e = pair()[0], torch.randn(2, 4, 64)
    for shape in [(2, 12, 16), (2, 11, 32)]:
        with pytest.raises(RuntimeError, match="shape"):
            fast(torch.randn(shape), e, slice(None), e)


@pytest.mark.parametrize(
    "normalise",
    [
        lambda self, x, *_: F.layer_norm(x, self.weight.shape, eps=1e-6),
        lambda self, x, *_: F.rms_norm(x, self.weight.shape),
        lambda self, x, *_: (
            (x - x.mean(-1, True).detach()) / (x.var(-1, False, True) + 1e-5) ** 0.5
        ),
    ],
)
def test_an_edited_norm_is_left_as_it_is(monkeypatch, normalise):
    monkeypatch.setattr(ConditionalLayerNorm, "_normalise", normalise)
    fast, plain = pair()
    assert not is_compiled(fast)
    assert_same(passed(fast), passed(plain))


def test_a_block_may_change_its_embedding_or_be_recomputed(monkeypatch):
    usual = Block.forward

    def edited(self, x, e, *rest, **more):
        return checkpoint(usual, self, x, 2 * e if rest else e, *rest, **more, use_reentrant=False)

    monkeypatch.setattr(Block, "forward", edited)
    assert_same(*map(passed, pair()))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: prune.l1_unstructured(model.norm.modulation, "weight", 0.5),
        lambda model: model.norm.modulation.register_forward_hook(lambda *given: given[2][::-1]),
        lambda model: fold_norms(model.blocks[0], model.norm.weight.new_ones(64)),
        lambda model: model.double(),
    ],
)
def test_later_changes_to_a_layer_are_followed(change):
    fast, plain = pair()
    change(fast)
    change(plain)
    assert_same(passed(fast), passed(plain))


def test_a_pass_keeps_nothing_alive():
    e = torch.randn(2, 4, 64, requires_grad=True) * 2
    fast, seen = pair()[0], weakref.ref(e)
    fast(torch.randn(2, 12, 32), e, slice(None), e)
    del e
    assert seen() is None
