"""The `quick` recipe for photographs: FastNet, its augmentation and its optimiser."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import dt_cnt
from dt_cnt.engine.loop import Loop
from dt_cnt.runs import Run
from dt_cnt.vision.fastnet import Whitening
from dt_cnt.vision.splits import Resident
from dt_cnt.vision.trainer import VisionTrainer
from tests.helpers import as_flags
from tests.tasks import loss_of, vision_settings
from tests.vision import writers
from tests.vision.writers import PHOTOS, TINY

IMAGES = PHOTOS[:6, :8, :8].transpose(0, 3, 1, 2)


def task_on_six_images(**given):
    split = Resident.of(IMAGES, np.arange(6) % 2)
    settings = vision_settings(**TINY | {"task": "cifar10"} | given)
    return VisionTrainer(settings, split, split, ("a", "b"), torch.device("cpu"))


def shown_in(task, updates):
    """Return the bytes of each image that the model trains on."""
    seen = []
    task.model.register_forward_pre_hook(lambda model, inputs: seen.extend(inputs[0]))
    for update in range(updates):
        loss_of(task, update)
    return [image.numpy().tobytes() for image in seen]


BOTH_VIEWS = sorted(view.tobytes() for image in IMAGES for view in (image, image[..., ::-1]))


@pytest.mark.parametrize(("channels", "stride", "kept"), [(3, 1, 12), (1, 1, 4), (3, 2, 12)])
def test_whitening_makes_correlated_patches_white(channels, stride, kept):
    torch.manual_seed(0)
    images = 5 * F.avg_pool2d(torch.randn(20, channels, 18, 18), 3, 1)
    layer = Whitening(channels, stride)
    layer.fit(images)
    positive, negative = layer(images).chunk(2, dim=1)
    components = (positive - negative).transpose(0, 1).flatten(1)
    moments = components @ components.T / components.shape[1]
    assert_close(moments, torch.eye(kept), atol=0.01, rtol=0)


def test_two_epochs_show_both_views_of_every_image_even_if_a_batch_spans_them():
    seen = shown_in(task_on_six_images(), 3)  # batches of 4
    assert sorted(seen) == BOTH_VIEWS
    assert 0 < len(set(seen[:6]) & {image.tobytes() for image in IMAGES}) < 6


@pytest.mark.parametrize(("epochs", "shifted"), [(9, False), (10, True)])
def test_only_a_long_run_shifts_its_images(epochs, shifted):
    seen = shown_in(task_on_six_images(steps=None, epochs=epochs), 1)
    assert set(seen).issubset(BOTH_VIEWS) != shifted


def test_the_rate_rises_and_falls_in_straight_lines():
    task = task_on_six_images(steps=110, **{"optim.warmup": 1 / 11, "optim.lr": 1})
    rates = [task.rate(update, "model") for update in (0, 4, 10, 35, 109)]
    assert rates == pytest.approx([0.1, 0.5, 1, 0.75, 0.01])


@pytest.mark.parametrize("flip", [True, False])
def test_a_model_trained_with_flips_gives_a_mirror_image_the_same_probabilities(flip):
    chosen = {"task": "cifar10", "data": writers.cifar_binary(Path(), 10), "data.flip": flip}
    classifier = dt_cnt.load_classifier(dt_cnt.train_vision(TINY | chosen | {"cnt": True})["run"])
    one, other = (classifier.classify(x).probabilities for x in (PHOTOS[0], PHOTOS[0, :, ::-1]))
    assert (one == other) == flip


def test_the_layer_that_reads_the_noisy_label_stays_alive_with_many_classes():
    classes = 1000
    split = Resident.of(IMAGES, np.arange(6))
    settings = vision_settings(task="imagenet", cnt=True, channels=2, steps=20, batch_size=16)
    names = tuple(map(str, range(classes)))
    task = VisionTrainer(settings, split, split, names, torch.device("cpu"))
    loop = Loop(task, Run("run"), settings.train)
    for _ in range(task.updates):
        loop.update()
    pre_activations = task.model.hint_embedding.target[0](2 * torch.eye(classes) - 1)
    assert (pre_activations < -5).float().mean() < 0.05  # below that, Mish is flat


@pytest.mark.parametrize(
    ("given", "peak"),
    [
        ({"steps": 350}, 0.025),
        ({"steps": 1400}, 0.025),
        ({"steps": 5600}, 0.0125),  # four times the length, so half of the rate
        ({"steps": None, "epochs": 5600, "batch_size": 6}, 0.0125),
        ({"steps": 5600, "optim.lr": 0.02}, 0.02),
        ({"steps": 5600, "optim.lr": 0.02, "optim.full_rate_steps": 350}, 0.005),
        ({"steps": 5600, "optimiser": "sgd"}, 0.1),
    ],
)
def test_a_long_run_lowers_the_presets_rate_but_not_a_given_one(given, peak):
    task = task_on_six_images(**given)
    rates = [task.rate(update, "model") for update in range(task.updates)]
    assert max(rates) == pytest.approx(peak)


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({"task": "cifar10", "optimiser": "adam"}, 1e-3),
        ({"task": "shapes", "optimiser": "adam"}, 1e-3),
        ({"task": "shapes", "optimiser": "muon"}, 0.025),
        ({"task": "cifar10", "preset": "paper", "optimiser": "adam"}, 1e-3),
        ({"model": "vit", "optimiser": "sgd"}, 0.1),
        ({"model": "vit", "preset": "paper", "optimiser": "adam"}, 1e-4),  # the preset's own
        ({"task": "shapes", "optimiser": "adam", "optim.lr": 0.1}, 0.1),
    ],
)
def test_a_chosen_optimiser_gets_a_rate_that_suits_it(given, rate):
    assert vision_settings(**given).optim.lr == rate


def test_another_network_or_optimiser_does_not_get_muons_rate(refused):
    assert vision_settings(task="cifar10").optim.name == "muon"
    for given in {"model": "resnet9"}, {"optimiser": "sgd"}, {"model": "mine:net"}:
        assert vision_settings(task="cifar10", **given).optim.lr == 0.1
    small = TINY | {"data.train_images": 4, "data.test_images": 4}
    assert "has none" in refused(
        "train-vision", *as_flags(small), "--model=vit", "--optimiser=muon"
    )
