"""Edits that leave the outputs as they are, and change only what is learnt."""

import copy

import pytest
import torch
from torch.testing import assert_close

from dt_cnt.cnt.norms import ConditionalBatchNorm, ConditionalScaleShift, Modulation
from dt_cnt.nn.encoders import FrameEncoder
from dt_cnt.nn.fast import accelerate
from dt_cnt.nn.transformer import Layout, Transformer


def encoder():
    stacks = torch.randint(256, (1, 1, 4, 84, 84), dtype=torch.uint8).repeat(2, 8, 1, 1, 1)
    return FrameEncoder((8, 8, 8), 4, True), lambda model: model(stacks)


def batch_norm():
    x = torch.randn(3, 64, 16, 16).contiguous(memory_format=torch.channels_last)
    e = torch.randn(3, 5)
    return ConditionalBatchNorm(64, 5), lambda model: model(x, e)


def transformer():
    x, e = torch.randn(2, 12, 8), torch.randn(2, 4, 5)
    model = Transformer(Layout(8, 2, 2, 16, 0.0), 5)
    return model, lambda model: model(x, e, slice(1, None, 3), e)


def gradients(model, call):
    call(model).sin().mean().backward()
    return [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]


def stopped(x):
    return x.detach()


def halved(x):
    return (x + x.detach()) / 2


@pytest.mark.parametrize("edit", [stopped, halved])
@pytest.mark.parametrize(
    ("build", "kind", "method"),
    [
        (encoder, FrameEncoder, "convolve"),
        (batch_norm, ConditionalScaleShift, "_modulate"),
        (transformer, Modulation, "forward"),
    ],
)
def test_an_edit_to_the_gradients_alone_is_followed(monkeypatch, build, kind, method, edit):
    usual = getattr(kind, method)
    edited = {
        "convolve": lambda self, stacks: edit(usual(self, stacks)),
        "_modulate": lambda self, x, scale, shift: usual(self, x, edit(scale), shift),
        "forward": lambda *args: tuple(map(edit, usual(*args))),
    }
    monkeypatch.setattr(kind, method, edited[method])
    torch.manual_seed(0)
    plain, call = build()
    fast = copy.deepcopy(plain)
    accelerate(fast)
    assert_close(gradients(fast, call), gradients(plain, call))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(("build", "name"), [(encoder, "conv3"), (transformer, "norm.modulation")])
def test_a_backward_hook_is_called(build, name):
    torch.manual_seed(0)
    (model, call), calls = build(), []
    accelerate(model)
    layer = model.get_submodule(name)
    if build is encoder:  # whose ReLU works in place, which torch refuses after such a hook
        layer.register_backward_hook(lambda *args: calls.append(1))
    else:
        layer.register_full_backward_hook(lambda *args: calls.append(1))
    gradients(model, call)
    assert calls == [1]


@pytest.mark.parametrize("training", [True, False])
def test_an_edit_for_one_mode_is_followed_whichever_mode_came_first(monkeypatch, training):
    usual = FrameEncoder.convolve

    def edited(self, stacks):
        return usual(self, 255 - stacks if self.training == training else stacks)

    monkeypatch.setattr(FrameEncoder, "convolve", edited)
    torch.manual_seed(0)
    plain, call = encoder()
    fast = copy.deepcopy(plain).train(not training)
    accelerate(fast)
    assert_close(call(fast.train(training)), call(plain.train(training)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_that_is_loaded_for_play_is_accelerated(mode):
    torch.manual_seed(0)
    with mode():
        model = encoder()[0].requires_grad_(False).eval()
        accelerate(model)
    assert "convolve" in vars(model)
    assert not any(weight.requires_grad or weight.grad for weight in model.parameters())
