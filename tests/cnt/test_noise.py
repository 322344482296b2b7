import math

import pytest
import torch

from dt_cnt import corrupt
from dt_cnt.cnt.noise import draw_noise, schedule, training_hint
from dt_cnt.cnt.recipe import Recipe


def test_the_schedules_table():
    a, s = schedule(torch.tensor([0.1, 0.25, 0.5, 0.75, 1.0]))
    assert a.tolist() == pytest.approx([0.942236, 0.715785, 0.275960, 0.057305, 0.006409], abs=1e-6)
    assert s.tolist() == pytest.approx([0.334951, 0.698320, 0.961169, 0.998357, 0.999979], abs=1e-6)


def test_the_smallest_noise_level_does_not_cancel():
    assert schedule(torch.tensor(1e-5))[1].item() == pytest.approx(math.sqrt(2e-6), rel=1e-3)


@pytest.mark.parametrize(("noise", "mean_size"), [("gaussian", 0.79788), ("laplace", 0.70711)])
def test_noise_has_unit_variance_and_its_own_shape(noise, mean_size):
    z = draw_noise((400_000,), noise, torch.Generator().manual_seed(0))
    assert [z.mean(), z.std(), z.abs().mean()] == pytest.approx([0, 1, mean_size], abs=0.01)


@pytest.mark.parametrize("noise", ["gaussian", "laplace"])
def test_each_example_is_corrupted_at_its_own_level(noise):
    torch.manual_seed(0)
    noisy = corrupt(torch.ones(2, 200_000), torch.tensor([0.1, 0.5]), noise=noise)
    assert noisy.mean(1).tolist() == pytest.approx([0.942236, 0.275960], abs=0.01)
    assert noisy.std(1).tolist() == pytest.approx([0.334951, 0.961169], abs=0.01)


@pytest.mark.parametrize(
    ("t", "noise", "cause"),
    [
        ([0.5], "gaussian", "expected y"),
        ([0.5, 2], "gaussian", "between"),
        ([0, 1], "pink", "pink"),
    ],
)
def test_bad_arguments(t, noise, cause):
    with pytest.raises(ValueError, match=cause):
        corrupt(torch.ones(2, 3), torch.tensor(t), noise)


def test_what_each_method_shows():
    def hint(label, method):
        target = torch.eye(2)[label].expand(50_000, 2)
        return training_hint(target, Recipe(method), 0.0, torch.Generator().manual_seed(0))

    assert hint(0, "baseline") is None
    assert torch.equal(hint(0, "only-noise").y, hint(1, "only-noise").y)
    assert (hint(0, "only-noise").t == 1).all()
    t, y = hint(0, "cnt")
    assert t.quantile(torch.tensor([0.1, 0.5, 0.9])).tolist() == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.01
    )
    assert y[t < 0.01].mean(0).tolist() == pytest.approx([1, -1], abs=0.01)
