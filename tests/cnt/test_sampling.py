"""Real targets, a hint for each token, and drawing from a denoiser."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dt_cnt
from dt_cnt.cnt.noise import schedule
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.cnt.sampling import denoise
from examples import two_answers


def test_with_the_exact_denoiser_of_a_gaussian_it_draws_that_gaussian():
    def posterior_mean(hint):
        a, s = schedule(hint.t[:, None])
        return 0.5 + a * 0.09 / (a**2 * 0.09 + s**2) * (hint.y - a * 0.5)

    z = torch.linspace(-2, 2, 9)[:, None]
    assert_close(denoise(posterior_mean, z, 1000, Recipe()), 0.5 + 0.3 * z, atol=0.01, rtol=0)


def test_a_regression_with_two_answers():
    torch.manual_seed(0)
    model, x = two_answers.train(800), torch.full((1000, 1), 0.5)
    mean, drawn = (dt_cnt.sample(model, x, steps=n) for n in (1, 20))
    assert mean.mean() == pytest.approx(0.7 * 10.5 + 0.3 * 3.5, abs=0.4)
    shares = [((drawn - answer).abs() < 0.7).float().mean() for answer in (10.5, 3.5)]
    assert shares == pytest.approx([0.7, 0.3], abs=0.1)
    assert sum(shares) > 0.9
    assert model.training


def test_real_targets_are_standardised_by_all_that_training_has_shown():
    model = dt_cnt.add_cnt(nn.Sequential(nn.LayerNorm(2)), 2, targets="real")
    targets = torch.randn(70, 2) * torch.tensor([50, 0]) + 9
    for part in targets.split([3, 60, 7]):
        model(part, target=part)
    assert_close(
        model.moments(), (targets.mean(0), torch.tensor([targets[:, 0].std(correction=0), 1]))
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, 'targets="real"'),
        ({"targets": "real", "method": "cnt-plus"}, "annealed"),
        ({"targets": "real", "method": "only-noise"}, "never saw"),
    ],
)
def test_a_recipe_that_cannot_sample_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        dt_cnt.sample(
            dt_cnt.add_cnt(nn.Sequential(nn.LayerNorm(2)), 2, **options), torch.ones(1, 2)
        )


class Laid(nn.Module):
    """Tokens (B, T, C), which its norm sees in another layout."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.norm = layout, nn.GroupNorm(1, 4) if layout == "flat" else nn.LayerNorm(4)

    def forward(self, x):
        if self.layout == "flat":
            return self.norm(x.flatten(0, 1)).view(x.shape)
        if self.layout == "runs":
            return self.norm(x.repeat_interleave(3, 1))[:, 1::3]
        return (
            self.norm(x.transpose(0, 1)).transpose(0, 1)
            if self.layout == "turned"
            else self.norm(x)
        )


@pytest.mark.parametrize("layout", ["plain", "flat", "runs", "turned"])
def test_each_token_gets_its_own_hint_and_no_other(layout):
    turned = ["norm"] if layout == "turned" else []
    model = dt_cnt.add_cnt(Laid(layout), 3, init="xavier", sequence_first=turned)
    x, t, y = torch.randn(2, 5, 4), torch.rand(2, 5), torch.randn(2, 5, 3)
    alone = [model(x[:, k : k + 1], hint=(t[:, k], y[:, k])) for k in range(5)]
    assert_close(model(x, hint=(t, y)), torch.cat(alone, 1))


@pytest.mark.parametrize(("inputs", "hinted"), [([1, 2, 0, 0], 3), ([1, 2, 1, 0], 1)])
def test_every_known_token_gets_a_hint_only_where_its_class_is_the_next_input(inputs, hinted):
    net, seen = nn.Sequential(nn.Embedding(3, 4), Laid("plain")), []
    model, target = dt_cnt.add_cnt(net, 3, level_power=1000), torch.tensor([[2, 0, -100, 1]])
    model.embedding.register_forward_pre_hook(lambda _, hint: seen.extend(hint))
    torch.manual_seed(0)
    model(torch.tensor([inputs]), target=target)
    shown = seen[0] < 1  # and all but clean
    assert shown.sum() == hinted
    assert torch.equal(seen[1].argmax(-1)[shown], target[shown])


def test_a_language_model_learns_to_count_and_generates():
    pytest.importorskip("transformers")
    from examples import language_model

    torch.manual_seed(0)
    model, start = language_model.train(120), torch.tensor([[6, 7]])
    assert model.sites[0].modulation.weight.any()
    for net, beams in (model, 1), (model, 2), (dt_cnt.fold(model), 1):
        assert net.generate(start, max_new_tokens=4, num_beams=beams).tolist() == [
            [6, 7, 8, 9, 0, 1]
        ]


def test_a_bidirectional_tagger_does_not_lean_on_its_neighbours_hints():
    def sentences(count):  # all tokens have one tag, which each shows only faintly
        tags = torch.randint(4, (count, 1)).expand(-1, 12)
        return 0.5 * nn.functional.one_hot(tags, 4) + torch.randn(count, 12, 4), tags

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True, norm_first=True)
    model = dt_cnt.add_cnt(nn.Sequential(nn.Linear(4, 16), layer, nn.Linear(16, 4)), 4, width=8)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(200):
        x, tags = sentences(32)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x, target=tags).mT, tags).backward()
        optimiser.step()
    x, tags = sentences(1000)
    best = (x.sum(1).argmax(-1) == tags[:, 0]).float().mean()
    assert (model.eval()(x).argmax(-1) == tags).float().mean() > best - 0.07


def test_classes_for_as_many_tokens_as_there_are_classes_are_not_read_as_multi_hot():
    whole, x = torch.tensor([[0, 1, 1, 0]] * 2), torch.randn(2, 4, 4)
    with pytest.raises(ValueError, match="ambiguous"):
        dt_cnt.add_cnt(Laid("plain"), 4)(x, target=whole)
    assert dt_cnt.add_cnt(Laid("plain"), 4)(x[:, 0], target=whole).shape == (2, 4)
