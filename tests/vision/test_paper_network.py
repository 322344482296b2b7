"""The `paper` preset's ResNet9 against the same network in plain PyTorch."""

import pytest
import torch
from torch.testing import assert_close

import dt_cnt
from dt_cnt.cnt.noise import Hint
from dt_cnt.cnt.norms import fold_norms
from dt_cnt.vision import optim
from dt_cnt.vision.model import ModelCard, VisionModel
from dt_cnt_benchmarks.plain_resnet import PlainResNet9
from tests.helpers import as_flags
from tests.tasks import vision_settings
from tests.vision.writers import TINY

CLASSES = 5


def paper_model(**given):
    s = vision_settings(task="cifar10", preset="paper", model="resnet9", channels=8, **given)
    sizes = {"channels": 3, "size": 16, "crop": 1, "classes": tuple("abcde")}
    torch.manual_seed(0)
    card = ModelCard(dataset=s.task, model=s.model, cnt=s.cnt, compute=s.train.compute, **sizes)
    return VisionModel(card), s


def examples():
    return torch.randn(6, 3, 16, 16), Hint(torch.rand(6), torch.randn(6, CLASSES))


@torch.no_grad()
def plain_copy(ours, cnt):
    """Copy the random weights. The norms' other parameters start as the authors' script has it."""
    plain = PlainResNet9(8, CLASSES, 0.0, cnt)
    pairs = [(plain.stem, ours.net.stem), (plain.head[4], ours.net.head)]
    pairs += zip(plain.head[:4:2], ours.net.hidden, strict=True)
    for theirs, mine in zip(plain.blocks, ours.net.blocks, strict=True):
        names = ["conv1", "conv2"] + ["shortcut"] * (mine.shortcut is not None)
        pairs += [(getattr(theirs, name), getattr(mine, name)) for name in names]
        for name in ("norm1", "norm2") if cnt else ():
            getattr(theirs, name).linear.weight.copy_(getattr(mine, name).modulation.weight)
            getattr(theirs, name).linear.bias.zero_()
    if cnt:
        embedding = ours.hint_embedding
        plain.frequencies.copy_(embedding.frequencies)
        pairs += [(plain.level, embedding.level), (plain.target, embedding.target)]
    for theirs, mine in pairs:
        theirs.load_state_dict(mine.state_dict())
    return plain


@pytest.mark.parametrize(("cnt", "fast"), [(False, True), (True, True), (True, False)])
def test_it_trains_as_the_plain_network_does(cnt, fast):
    decay = 0.5  # large, so that it matters whether a scale decays towards 0 or 1
    changes = {"model.dropout": 0, "optim.weight_decay": decay, "train.fast": fast}
    ours, s = paper_model(cnt=cnt, **changes)
    plain = plain_copy(ours, cnt)
    assert sum(p.numel() for p in ours.parameters()) == sum(p.numel() for p in plain.parameters())
    optimisers = (
        optim.optimiser(ours, s.optim),
        torch.optim.SGD(plain.parameters(), 0.1, 0.9, weight_decay=decay, nesterov=True),
    )
    for training in (True, True, True, False):  # the last uses the running statistics
        x, hint = examples()
        both = ours.train(training)(x, None, hint), plain.train(training)(x, hint if cnt else None)
        assert_close(*both, atol=1e-5, rtol=1e-4)
        for logits, optimiser in zip(both, optimisers, strict=True):
            optimiser.zero_grad()
            logits.log_softmax(1).diagonal().mean().neg().backward()
            optimiser.step()


@pytest.mark.parametrize("at_head", [False, True])
def test_with_folded_norms_the_hint_matters_only_if_the_head_reads_it(at_head):
    model = paper_model(cnt=True, **{"model.hint_at_head": at_head})[0].eval()
    (x, hint), (_, other) = examples(), examples()
    before = model(x, None, hint)
    fold_norms(model, model.hint_embedding(*hint)[0])
    assert_close(model(x, None, hint)[0], before[0])
    assert torch.equal(model(x, None, hint), model(x, None, other)) != at_head


def test_cnt_that_starts_from_a_baseline_has_its_outputs():
    chosen = TINY | {"preset": "paper", "data.train_images": 8, "data.test_images": 4}
    start = dt_cnt.train_vision(chosen | {"model": "resnet9"})["run"]
    still = {"cnt": True, "init_from": start, "optim.lr": 1e-12}
    runs = start, dt_cnt.train_vision(chosen | still)["run"]
    x = 255 * torch.rand(4, 1, 64, 64)
    logits = []
    for run in runs:
        torch.manual_seed(0)
        model = dt_cnt.load_classifier(run).model.train()  # the running statistics have moved
        logits.append(model(x, None, Hint(torch.ones(4), torch.ones(4, 2))))
    assert_close(*logits)


def test_only_a_resnets_head_takes_the_hint(refused):
    flags = as_flags(TINY | {"model": "caffenet", "model.hint_at_head": True})
    assert "is for the ResNets" in refused("train-vision", *flags)
