"""Each of the method's settings, against its definition, in each place that takes it."""

import json
import pickle
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dt_cnt
from dt_cnt.cnt.noise import schedule, training_hint
from dt_cnt.cnt.norms import ConditionalScaleShift
from dt_cnt.cnt.recipe import CNT_PLUS, Recipe
from dt_cnt.engine.trainer import evaluating
from tests.helpers import TINY
from tests.tasks import atari_task, loss_of, vision_settings, vision_task

QUARTILES = torch.tensor([0.25, 0.5, 0.75])
TARGET = torch.eye(2)[0].expand(100_000, 2)


def hint(progress=0.0, target=TARGET, **settings):
    stream = torch.Generator().manual_seed(0)
    return training_hint(target, Recipe("cnt", **settings), progress, stream)


def test_the_schedule_is_the_integral_of_its_linear_rate():
    times = np.linspace(0, 0.6, 1001)
    integral = np.trapezoid(1 + (5 - 1) * times, times)
    a, s = schedule(torch.tensor(0.6), (1, 5))
    assert [a.item(), s.item()] == pytest.approx(
        [np.exp(-integral / 2), np.sqrt(1 - np.exp(-integral))]
    )
    t, y = hint(beta_min=1, beta_max=5)
    assert y[(t - 0.6).abs() < 0.03, 0].mean().item() == pytest.approx(a.item(), abs=0.03)


def test_the_distribution_of_levels():
    assert_close(hint(level_power=2).t.quantile(QUARTILES), QUARTILES**2, atol=0.01, rtol=0)
    halfway = hint(0.2, anneal=0.4).t
    assert_close(halfway.quantile(QUARTILES), 0.5 + QUARTILES / 2, atol=0.01, rtol=0)
    assert (hint(hint_share=0.3).t < 1).float().mean() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("settings", [{"anneal": 0.4}, {"hint_share": 0}])
def test_an_example_without_a_hint_shows_nothing_of_its_target(settings):
    one, other = (hint(0.5, y, beta_max=1, **settings) for y in (TARGET, 1 - TARGET))
    assert torch.equal(one.y, other.y)
    assert (one.t == 1).all()
    assert one.y.std() == pytest.approx(1, abs=0.01)


def test_binary_coding():
    t, y = hint(coding="binary")
    assert y[t < 0.01].mean(0).tolist() == pytest.approx([1, 0], abs=0.01)


def test_the_gate_scales_the_hint_by_the_schedule():
    plain, gated = dt_cnt.HintEmbedding(3), dt_cnt.HintEmbedding(3, gate=True)
    gated.load_state_dict(plain.state_dict())
    t, y = torch.tensor([0.5, 1]), torch.randn(2, 3)
    assert_close(gated(t, y), plain(t, torch.tensor([[0.275960], [0.006409]]) * y))


@pytest.mark.parametrize(
    ("norms", "places"), [("early", [0, 1, 2]), ("late", [2, 3, 4]), ("last", [4])]
)
def test_which_norms_are_conditioned_in_a_network_and_in_play(norms, places, store_path):
    net = nn.Sequential(*(nn.LayerNorm(4) for _ in range(5)))
    assert [int(site.name) for site in dt_cnt.add_cnt(net, 3, norms=norms).sites] == places
    chosen = {"data": store_path, "cnt": True, "cnt.norms": norms, "cnt.init": "xavier"}
    policy = dt_cnt.load_policy(dt_cnt.train_atari(TINY | chosen)["run"])
    layers = [m for m in policy.model.modules() if isinstance(m, ConditionalScaleShift)]
    assert [place for place, layer in enumerate(layers) if layer.modulation] == places
    policy.reset(5)
    frames, history = dt_cnt.open_store(store_path)[0].frames[:1], policy._batch
    played = history.observe(frames, np.zeros(1))
    returns, actions, noise = (history.state[k][:, -1:] for k in ("returns", "actions", "noise"))
    inputs = returns, history.state["stack"][:, None], actions, torch.zeros(1, dtype=int)
    with torch.no_grad():
        logits = policy.model(*inputs, (torch.ones(1, 1), noise))
    assert_close(played, logits[:, -1].softmax(-1))


def test_a_norm_without_the_hint_still_reads_the_question():
    chosen = {"task": "sort-of-clevr", "cnt": True, "cnt.norms": "last", "cnt.init": "xavier"}
    norm = vision_task(**chosen).model.net.blocks[0].norm1
    e = torch.randn(3, 8 + 64, requires_grad=True)
    norm(torch.randn(3, 2, 4, 4), e).square().sum().backward()
    assert (e.grad[:, :8].any(), e.grad[:, 8:].all()) == (False, True)


def test_cnt_plus_is_one_bundle_everywhere_and_the_users_choice_wins(store_path):
    recipes = [
        atari_task(dt_cnt.open_store(store_path), {"method": "cnt-plus", "cnt.anneal": 0.123}),
        vision_task(method="cnt-plus", **{"cnt.anneal": 0.123}),
    ]
    recipes = [task.settings.cnt for task in recipes]
    recipes.append(
        dt_cnt.add_cnt(nn.Sequential(nn.LayerNorm(4)), 3, method="cnt-plus", anneal=0.123).recipe
    )
    for recipe in recipes:
        assert (CNT_PLUS | {"anneal": 0.123}).items() <= asdict(recipe).items()
    papers = vision_settings(cnt=True).cnt
    assert (papers.gate, papers.anneal, papers.hint_share, papers.level_power) == (False, 0, 1, 1)


@pytest.mark.parametrize("kind", ["atari", "vision"])
def test_both_tasks_anneal_by_their_progress(kind, store_path):
    chosen, seen = {"cnt": True, "cnt.anneal": 0.5, "steps": 8}, []
    task = (
        vision_task(**chosen)
        if kind == "vision"
        else atari_task(dt_cnt.open_store(store_path), chosen)
    )
    task.model.hint_embedding.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    for update in (0, 3, 4):
        loss_of(task, update)
    assert seen[0].min() < 0.75 <= seen[1].min() < 1 == seen[2].min()


def test_add_cnt_anneals_only_when_told_its_progress_and_compiles_once():
    torch.compiler.reset()
    model = dt_cnt.add_cnt(nn.Sequential(nn.LayerNorm(4)), 3, anneal=0.5, init="xavier")
    x, labels = torch.randn(64, 4), torch.randint(3, (64,))
    with pytest.raises(RuntimeError, match="set_progress"):
        model(x, target=labels)
    compiled = torch.compile(model, backend="eager", fullgraph=True)

    def reads_labels(progress):
        compiled.set_progress(progress)
        outputs = []
        for target in (labels, (labels + 1) % 3):
            torch.manual_seed(0)
            outputs.append(compiled(x, target=target))
        return not torch.equal(*outputs)

    assert reads_labels(0)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [reads_labels(progress) for progress in (0.4, 0.5, 1)] == [True, False, False]


def test_a_model_that_was_pickled_without_a_recipe_still_trains():
    model = dt_cnt.add_cnt(nn.Sequential(nn.LayerNorm(4)), 3, noise="laplace")
    del model.recipe, model._progress, model._progress_set, model.embedding.gate
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded(torch.randn(2, 4), target=torch.tensor([0, 2])).shape == (2, 4)
    assert loaded.recipe == Recipe("cnt", "laplace")


@pytest.mark.parametrize("setting", ["anneal=2", "coding=ternary", "beta_min=30", "gate=maybe"])
def test_a_bad_setting_is_named(setting, refused):
    assert setting.partition("=")[0] in refused("train-vision", f"--set=cnt.{setting}")


def test_noise_sensitivity_is_the_share_of_predictions_that_two_draws_change():
    task = vision_task(cnt=True, **{"data.test_images": 4000})
    # Each head is a fair coin that the noise tosses, so both agree once in four.
    task.model.forward = lambda images, questions, hint: hint.y
    with evaluating(task.model, task.device):
        assert task.evaluate(0)[0]["noise_sensitivity"] == pytest.approx(0.75, abs=0.03)
        task.model.forward = lambda images, questions, hint: images.flatten(1)[:, :2] - 1.0
        assert task.evaluate(0)[0]["noise_sensitivity"] == 0


class Tossed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, returns_to_go, states, actions, first_step, hint):
        return self.scale * hint[1]


def test_every_atari_cnt_run_reports_it_even_without_held_out_episodes(store_path, trained):
    chosen = {"data": store_path, "method": "only-noise", "data.holdout": 0}
    result = dt_cnt.train_atari(TINY | chosen, Tossed())
    assert result["noise_sensitivity"] == pytest.approx(0.75, abs=0.12)  # one of four actions
    assert "noise_sensitivity" in json.loads(Path(trained, "result.json").read_text())


def test_an_own_embedding_without_the_gate_cannot_pass_for_cnt_plus(store_path):
    model = Tossed()
    model.embedding = dt_cnt.HintEmbedding(4)
    with pytest.raises(dt_cnt.UserError, match="gate=True"):
        dt_cnt.train_atari(TINY | {"data": store_path, "method": "cnt-plus"}, model)


def test_a_run_in_which_cnt_is_off_says_so(store_path, capsys):
    class Deaf(Tossed):
        def forward(self, returns_to_go, states, actions, first_step, hint):
            return self.scale * torch.ones_like(hint[1])

    config = TINY | {"data": store_path, "steps": 1}
    dt_cnt.train_atari(config | {"cnt": True}, Tossed())
    assert "CNT" not in capsys.readouterr().out
    dt_cnt.train_atari(config | {"cnt": True}, Deaf())
    assert "trains without CNT" in capsys.readouterr().out
    dt_cnt.train_atari(config)
    assert "cnt.width has no effect" in capsys.readouterr().out
