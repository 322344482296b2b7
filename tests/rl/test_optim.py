import pytest

from dt_cnt.algos.dt import DecisionTransformer
from dt_cnt.algos.settings import ModelSettings
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.config import OptimSettings
from dt_cnt.rl.optim import cosine_rate, stock_optimiser


def test_the_rate_warms_up_falls_and_stays_at_its_floor():
    rates = [cosine_rate(update, 1000, 1024, OptimSettings()) for update in range(4000)]
    assert [rates[update] for update in (0, 4, 9)] == pytest.approx([6e-5, 3e-4, 6e-4])
    assert rates[604] == pytest.approx(3e-4)  # half-way from update 10 to update 1200
    assert rates[9:] == sorted(rates[9:], reverse=True)
    assert rates[1200:] == pytest.approx([6e-5] * 2800)


def test_only_linear_and_convolution_weights_decay():
    model = DecisionTransformer(ModelSettings(layers=1), Recipe(), 4, 9)
    decayed, spared = stock_optimiser(model, OptimSettings()).param_groups
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0)
    expected = {n for n in names.values() if n.endswith(".weight") and "norm" not in n}
    assert {names[id(parameter)] for parameter in decayed["params"]} == expected
    assert len(decayed["params"]) + len(spared["params"]) == len(names)
