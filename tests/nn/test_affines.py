import copy
import weakref

import pytest
import torch
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dt_cnt.cnt.norms import Modulation, fold_norms
from dt_cnt.nn.fast import accelerate
from dt_cnt.nn.transformer import Block, Layout, Transformer

ROWS = slice(1, None, 3)


def pair():
    torch.manual_seed(0)
    plain = Transformer(Layout(8, 2, 2, 16, 0.0), 5).double()
    for weight in plain.parameters():
        weight.data.normal_()
    plain.blocks[0].mlp_norm.modulation = None  # as a recipe may leave it
    fast = copy.deepcopy(plain)
    accelerate(fast)
    return fast, plain


def passed(model):
    torch.manual_seed(1)
    x, e = (torch.randn(2, *s, dtype=torch.float64, requires_grad=True) for s in ((12, 8), (4, 5)))
    out = model(x, e, ROWS, e)
    out.square().sum().backward()
    return out, x.grad, e.grad, {name: p.grad for name, p in model.named_parameters()}


def test_one_product_gives_the_plain_outputs_and_gradients():
    def own_products(model):
        x, e = torch.ones(2, 12, 8).double(), torch.ones(2, 4, 5).double()
        with FlopCounterMode(display=False) as counter:
            model(x, e, ROWS, e)
        return sum(name.endswith("modulation") for name in counter.get_flop_counts())

    fast, plain = pair()
    assert (own_products(fast), own_products(plain)) == (0, 4)
    assert_close(passed(fast), passed(plain))
    assert_close(passed(copy.deepcopy(fast)), passed(copy.deepcopy(plain)))


def test_an_edited_modulation_is_left_as_it_is(monkeypatch):
    usual = Modulation.forward
    monkeypatch.setattr(Modulation, "forward", lambda self, e, *rest: usual(self, e.tanh(), *rest))
    assert_close(*map(passed, pair()))


def test_a_block_may_change_its_embedding_or_be_recomputed(monkeypatch):
    usual = Block.forward

    def edited(self, x, e, *rest, **more):
        return checkpoint(usual, self, x, 2 * e if rest else e, *rest, **more, use_reentrant=False)

    monkeypatch.setattr(Block, "forward", edited)
    assert_close(*map(passed, pair()))


@pytest.mark.parametrize("name", ["weight", "bias", "modulation.weight"])
def test_a_block_may_clip_its_weights_during_a_pass(monkeypatch, name):
    usual = Block.forward

    def edited(self, *given, **more):
        with torch.no_grad():
            self.attention_norm.get_parameter(name).clamp_(-0.5, 0.5)
        return usual(self, *given, **more)

    monkeypatch.setattr(Block, "forward", edited)
    assert_close(*map(passed, pair()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_block_may_change_its_embedding_in_place(monkeypatch, mode):
    usual = Block.forward

    def edited(self, x, e, *rest, **more):
        return usual(self, x, e.mul_(2), *rest, **more)

    @mode()
    def outputs(model):
        x, e = torch.arange(192.0).view(2, 12, 8).sin().double(), torch.ones(2, 4, 5).double()
        return model(x, e, ROWS, e)

    monkeypatch.setattr(Block, "forward", edited)
    assert_close(*map(outputs, pair()))


def double_the_scale(module, inputs, out):
    out[0].mul_(2)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: prune.l1_unstructured(model.norm, "weight", 0.5),
        lambda model: prune.l1_unstructured(model.norm.modulation, "weight", 0.5),
        lambda model: model.norm.modulation.register_forward_hook(double_the_scale),
        lambda model: fold_norms(model.blocks[0], torch.ones(5, dtype=torch.float64)),
    ],
)
def test_later_changes_to_a_layer_are_followed(change):
    fast, plain = pair()
    change(fast)
    change(plain)
    for _ in range(2):
        assert_close(passed(fast), passed(plain))


def test_a_pass_keeps_nothing_alive():
    e = torch.randn(2, 4, 5, dtype=torch.float64, requires_grad=True) * 2
    fast, seen = pair()[0], weakref.ref(e)
    fast(torch.randn(2, 12, 8, dtype=torch.float64), e, ROWS, e)
    del e
    assert seen() is None
