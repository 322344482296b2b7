"""The vision task: its networks, recipes, hints and figures."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.cnt.noise import Hint
from dt_cnt.engine.trainer import evaluating
from dt_cnt.vision import augment
from dt_cnt.vision.model import ModelCard, VisionModel
from dt_cnt.vision.splits import Resident
from dt_cnt.vision.trainer import VisionTrainer
from tests.tasks import loss_of, vision_settings, vision_task
from tests.vision.writers import TINY

CPU = torch.device("cpu")


@pytest.mark.parametrize("task", ["shapes", "sort-of-clevr"])
@pytest.mark.parametrize(
    "changes",
    [
        {"model": "resnet18", "model.stem": "imagenet", "model.pool": "flatten"},
        {"model": "resnet9", "model.norm": "group"},
        {"model": "fastnet", "model.stem": "imagenet", "optimiser": "sgd"},
        {"model": "caffenet", "model.norm": "none"},
        {"model": "vit", "model.patch": 16},
    ],
    ids=lambda changes: changes["model"],
)
def test_cnt_starts_as_the_baseline_and_every_parameter_learns(task, changes):
    baseline, cnt = (vision_task(task=task, method=m, **changes) for m in ("baseline", "cnt"))
    assert_close(loss_of(cnt, 0), loss_of(baseline, 0))
    for update in range(2):  # the embeddings get a gradient once W has left zero
        loss_of(cnt, update).backward()
        cnt.optimisers["model"].step()
    assert [name for name, p in cnt.model.named_parameters() if not p.grad.any()] == []


def test_a_resnet18_with_a_linear_head_has_the_known_number_of_parameters():
    s = vision_settings(task="cifar10", preset="paper", **{"model.head": "linear"})
    sizes = {"channels": 3, "size": 32, "crop": 1, "classes": tuple("0123456789")}
    model = VisionModel(ModelCard(dataset=s.task, model=s.model, cnt=s.cnt, **sizes))
    assert sum(p.numel() for p in model.parameters()) == 11_172_170


def test_the_papers_recipes():
    def recipe(**given):
        s = vision_settings(preset="paper", **given)
        return s.train.epochs, s.train.batch_size, s.data.mixup, s.optim.lr, s.model.activation

    assert recipe(task="cifar100") == (2000, 100, 1, 0.1, "mish")
    assert recipe(task="tiny-imagenet", channels=8) == (1000, 100, 0.5, 0.1, "mish")
    assert recipe(task="cifar10", model="resnet9")[2] == 0.5
    assert recipe(task="shapes", model="resnet9") == (200, 100, 0, 0.1, "mish")
    assert recipe(task="sort-of-clevr")[2:] == (0, 0.1, "relu")
    assert recipe(task="sort-of-clevr", model="vit") == (100, 64, 0, 1e-4, "mish")
    assert vision_task(steps=None, epochs=2).updates == 10


@pytest.mark.parametrize(("epochs", "warmup_epochs"), [(2000, 10), (100, 10), (30, 3)])
def test_the_papers_schedule_warms_up_for_ten_epochs_or_a_tenth_of_the_run(epochs, warmup_epochs):
    task = vision_task(preset="paper", steps=None, epochs=epochs, batch_size=2)  # 10 an epoch
    warm, half, late = 10 * warmup_epochs, 5 * epochs, 8 * epochs
    updates = warm // 2 - 1, warm - 1, half - 1, half, late - 1, late
    rates = [task.rate(update, "model") for update in updates]
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.01, 0.01, 0.001])


def test_evaluation_reads_no_label():
    task, seen = vision_task(method="cnt", **{"cnt.init": "xavier"}), []
    task.model.register_forward_hook(lambda model, inputs, logits: seen.append((inputs[2], logits)))
    with evaluating(task.model, CPU):
        scores = task.evaluate(0)[0]
        task.test = replace(task.test, labels=1 - task.test.labels)
        assert task.evaluate(0)[0]["accuracy"] == 1 - scores["accuracy"]
    assert_close(seen[:2], seen[2:], atol=0, rtol=0)  # each evaluation draws twice
    assert (seen[0][0].t == 1).all()
    assert not any("hinted" in name for name in scores)


@pytest.mark.parametrize("method", ["cnt", "only-noise"])
def test_a_hint_at_low_noise_is_used_though_the_images_say_nothing(method):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(1, 1, 8, 8), dtype=np.uint8)  # a blank leaves every ReLU at 0
    split = Resident.of(image.repeat(600, axis=0), rng.integers(4, size=600))
    chosen = {"task": "cifar10", "method": method, "batch_size": 64, "cnt.width": 16}
    task = VisionTrainer(
        vision_settings(**TINY | chosen | {"steps": 150}), split, split, tuple("abcd"), CPU
    )
    adam = torch.optim.Adam(task.model.parameters(), 5e-3)
    for update in range(task.updates):
        loss_of(task, update).backward()
        adam.step()
        adam.zero_grad()
    with evaluating(task.model, CPU):
        scores = task.validate()
        clean = Hint(torch.full((600,), 0.05), 2.0 * F.one_hot(split.labels) - 1)
        right = task.model(split.images, None, clean).argmax(1) == split.labels
    assert scores["sample_accuracy"] < 0.33
    assert (right.float().mean() > 0.9) == (method == "cnt")
    if method == "cnt":
        hinted = [scores[f"hinted_accuracy@{level}"] for level in (0.1, 0.25, 0.5, 0.75)]
        assert hinted == sorted(hinted, reverse=True)
        assert hinted[0] > 0.9


def test_with_mixup_the_mixed_label_is_both_noised_and_scored(monkeypatch):
    monkeypatch.setattr("dt_cnt.cnt.noise.add_noise", lambda y, *rest: y)
    labels = np.arange(8) % 2
    split = Resident.of(np.repeat(200 * labels, 64).reshape(8, 1, 8, 8).astype(np.uint8), labels)
    chosen = {"task": "cifar10", "cnt": True, "data.mixup": 5, "data.pad": 0, "batch_size": 8}
    chosen |= {"data.label_smoothing": 0.3}  # which must reach the loss, and not the hint
    task, seen = VisionTrainer(vision_settings(**TINY | chosen), split, split, ("a", "b"), CPU), []
    task.model.register_forward_hook(lambda model, inputs, logits: seen.extend([*inputs, logits]))
    loss = loss_of(task, 0)
    images, _, hint, logits = seen
    share = images.mean((1, 2, 3)) / 200
    assert ((share > 0.05) & (share < 0.95)).any()
    soft = torch.stack([1 - share, share], dim=1)
    assert_close(hint.y, 2 * soft - 1)
    assert_close(loss, F.cross_entropy(logits, soft, label_smoothing=0.3))


def test_micro_batches_give_the_same_loss():
    whole, parts = (vision_task(model="vit", cnt=True, **{"train.micro_batch": n}) for n in (4, 3))
    assert_close(loss_of(parts, 1), loss_of(whole, 1))


def test_shifts_and_flips_are_each_images_own():
    image = torch.arange(1, 49, dtype=torch.uint8).reshape(3, 4, 4)
    padded = F.pad(image, (1, 1, 1, 1))
    crops = [padded[:, top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    images = image.expand(300, -1, -1, -1)
    shifted = augment.shift(images, 1, torch.manual_seed(0), torch.arange(300), 300)
    found = augment.flip(shifted, torch.arange(300) % 2 == 0)
    expected = crops + [crop.flip(-1) for crop in crops]
    assert {x.numpy().tobytes() for x in found} == {x.numpy().tobytes() for x in expected}


def test_a_holdout_keeps_each_question_with_its_image():
    whole, held = (vision_task(task="sort-of-clevr", **{"data.holdout": h}) for h in (0, 0.25))

    def examples(*splits):
        batches = (next(split.batches([(torch.arange(len(split)), None)])) for split in splits)
        rows = (row for batch in batches for row in zip(*batch, strict=True))
        return sorted(b"".join(part.numpy().tobytes() for part in row) for row in rows)

    assert (held.train.num_images, held.test.num_images) == (15, 5)
    assert examples(held.train, held.test) == examples(whole.train)
