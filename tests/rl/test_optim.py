import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dt_cnt
from dt_cnt.engine.muon import orthogonalised
from dt_cnt.settings.rl import OptimSettings
from dt_cnt.training.optim import built_in_optimiser, cosine_rate
from tests.tasks import atari_task


def test_the_rate_warms_up_falls_and_stays_at_its_floor():
    rates = [cosine_rate(update, 1000, 1024, OptimSettings()) for update in range(4000)]
    assert [rates[update] for update in (0, 4, 9)] == pytest.approx([6e-5, 3e-4, 6e-4])
    assert rates[604] == pytest.approx(3e-4)  # half-way from update 10 to update 1200
    assert rates[9:] == sorted(rates[9:], reverse=True)
    assert rates[1200:] == pytest.approx([6e-5] * 2800)


def test_only_linear_and_convolution_weights_decay(store_path):
    model = atari_task(dt_cnt.open_store(store_path), {}).model
    decayed, spared = built_in_optimiser(model, OptimSettings()).param_groups
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0)
    expected = {n for n in names.values() if n.endswith(".weight") and "norm" not in n}
    assert {names[id(parameter)] for parameter in decayed["params"]} == expected
    assert len(decayed["params"]) + len(spared["params"]) == len(names)


def test_muon_maps_each_singular_value_through_its_polynomial():
    matrices = torch.randn(3, 8, 50, generator=torch.Generator().manual_seed(0))
    matrices[1, 4:], matrices[2] = 0, matrices[2] * torch.logspace(0, -4, 8)[:, None]
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left @ torch.diag_embed(values) @ right
    assert_close(orthogonalised(matrices).double(), expected, atol=2e-3, rtol=0)


def test_muon_steps_as_torchs_does_and_leaves_the_rest_to_adamw():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(16, 40), nn.Tanh(), nn.Linear(40, 16), nn.Linear(16, 2))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    settings, hidden = OptimSettings(name="muon", lr=0.01), [theirs[0].weight, theirs[2].weight]
    biases = [layer.bias for layer in theirs if isinstance(layer, nn.Linear)]
    groups = [{"params": [theirs[3].weight]}, {"params": biases, "weight_decay": 0}]
    optimisers = [
        built_in_optimiser(ours, settings),
        torch.optim.Muon(hidden, 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.01, settings.betas, weight_decay=0.1),
    ]
    for step in range(4):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = other.grad = torch.randn_like(one)
        if step == 2:  # as resuming does
            saved, optimisers[0] = optimisers[0].state_dict(), built_in_optimiser(ours, settings)
            optimisers[0].load_state_dict(saved)
        for optimiser in optimisers:
            optimiser.step()
    for one, other, first in zip(*(m.parameters() for m in (ours, theirs, start)), strict=True):
        assert (one - other).norm() < 0.03 * (other - first).norm()  # torch's computes in bf16
