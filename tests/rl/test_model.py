import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dt_cnt
from dt_cnt import Windows, open_store
from dt_cnt.algos.dt import DecisionTransformer
from dt_cnt.cnt.noise import Hint
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.data.spaces import Spaces
from dt_cnt.models.encoders import FrameEncoder
from dt_cnt.models.fast import changed_pixels
from dt_cnt.models.spec import Spec
from dt_cnt.settings.model import ModelSettings
from dt_cnt_benchmarks.oracle import oracle_logits

BREAKOUT = Spaces.of_game("Breakout")
SMALL = {"context": 6, "layers": 3, "heads": 2, "width": 16, "channels": (4, 6, 8), "dropout": 0}


def make_model(method="cnt", shaken=True, **changes):
    torch.manual_seed(0)
    model = DecisionTransformer(
        Spec(BREAKOUT, ModelSettings(**SMALL | changes), Recipe(method=method), max_timestep=20)
    )
    if shaken:  # so that what starts at zero matters too
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
            model.encoder.mean_frame += 50 * torch.rand(84, 84)
            if changes.get("frames") == "by-pixel":
                model.encoder.spread_frame += 10 + 50 * torch.rand(84, 84)
    return model


@pytest.fixture
def inputs(store_path):
    """Windows at an episode's start, in a short episode, and beyond the table of times."""
    batch = Windows(open_store(store_path), 6).gather([0, 30, 60, 85])
    torch.manual_seed(1)
    return batch.returns_to_go - 3, *batch[1:4], Hint(torch.rand(4, 6), torch.randn(4, 6, 4))


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("cnt", {}),
        ("baseline", {}),
        ("cnt", {"policy": "bc", "layers": 1}),
        ("only-noise", {"frames": "standardised", "returns": "log", "timesteps": False}),
        ("cnt", {"frames": "by-pixel"}),
    ],
)
@pytest.mark.parametrize("windows", [1, 4], ids=["plain convolutions", "changes only"])
def test_outputs_and_gradients_equal_the_oracles(method, changes, windows, inputs):
    model = make_model(method, **changes)
    hint = None if method == "baseline" else Hint(*(part[:windows] for part in inputs[4]))
    arguments = *(part[:windows] for part in inputs[:4]), hint
    fast, plain = model(*arguments), oracle_logits(model, *arguments)
    assert_close(fast, plain, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(fast)
    ours, theirs = (torch.autograd.grad(x, model.parameters(), direction) for x in (fast, plain))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_in_bf16_the_accelerated_gradients_stay_near_the_oracles(inputs):
    model = make_model()
    with torch.autocast("cpu", torch.bfloat16):
        fast = model(*inputs)
    plain = oracle_logits(model, *inputs)
    assert fast.dtype == torch.bfloat16
    assert (fast - plain).norm() < 0.03 * plain.norm()
    found = (
        torch.autograd.grad(x.float().square().sum(), model.parameters()) for x in (fast, plain)
    )
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() < 0.15 * theirs.norm()


@given(st.lists(st.tuples(*(st.integers(0, n - 1) for n in (2, 9, 4, 84, 84))), max_size=12))
def test_the_encoder_misses_no_changed_pixel(pixels):
    torch.manual_seed(0)
    encoder = FrameEncoder((8, 8, 8), 8, standardise=True).double()
    states = torch.randint(0, 100, (1, 1, 4, 84, 84), dtype=torch.uint8).repeat(2, 9, 1, 1, 1)
    for pixel in pixels:
        states[pixel] = 255
    convs = encoder.conv1, encoder.conv2, encoder.conv3
    assert changed_pixels.convolve(states, None, None, convs[0].weight, convs, abs) is not None
    one_by_one = torch.stack([encoder(stack) for stack in states.flatten(0, 1)])
    assert_close(encoder(states).flatten(0, 1), one_by_one, atol=1e-10, rtol=0)


@pytest.mark.parametrize("method", ["cnt", "only-noise"])
def test_cnt_equals_the_baseline_at_initialisation(method, inputs):
    baseline = make_model("baseline", shaken=False)(*inputs[:4])
    assert_close(make_model(method, shaken=False)(*inputs), baseline)


def test_xavier_starts_away_from_the_baseline(inputs):
    model = DecisionTransformer(
        Spec(BREAKOUT, ModelSettings(**SMALL), Recipe(method="cnt", init="xavier"))
    )
    assert not torch.allclose(model(*inputs), model(*inputs[:4]), atol=1e-3)


def test_the_paper_model_has_two_million_parameters():
    model = DecisionTransformer(Spec(BREAKOUT, ModelSettings(), Recipe(), max_timestep=2654))
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(2.0e6, rel=0.02)


@pytest.mark.parametrize("policy", ["dt", "bc"])
@pytest.mark.parametrize("k", [0, 2, 4])
def test_action_k_and_all_later_inputs_change_no_logit_up_to_step_k(policy, k, inputs):
    model = make_model(policy=policy)
    returns, states, actions, first_step = (part.clone() for part in inputs[:4])
    t, y = (part.clone() for part in inputs[4])
    actions[:, k:] = (actions[:, k:] + 1) % 4
    for later in (returns, t, y):
        later[:, k + 1 :] *= 0.5
    states[:, k + 1 :, :, 10:20, 10:20] += 9
    before, after = model(*inputs), model(returns, states, actions, first_step, Hint(t, y))
    assert_close(after[:, : k + 1], before[:, : k + 1], atol=1e-6, rtol=0)
    assert (after - before)[:, k + 1].abs().max() > 1e-3


def test_without_a_hint_the_model_draws_pure_noise_and_reads_no_label(inputs):
    model, (returns, states, actions, first_step, _) = make_model().eval(), inputs
    relabelled = torch.cat([actions[:, :-1], (actions[:, -1:] + 1) % 4], dim=1)
    torch.manual_seed(5)
    drawn = model(returns, states, relabelled, first_step)
    torch.manual_seed(5)
    noise = Hint(torch.ones(4, 6), torch.randn(4, 6, 4))
    assert torch.equal(drawn, model(returns, states, actions, first_step, noise))


def test_dropout_acts_in_training_only(inputs):
    model = make_model(dropout=0.1)
    assert not torch.allclose(model(*inputs), model(*inputs))
    assert_close(model.eval()(*inputs), oracle_logits(model, *inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_policy_reads_its_frames(trained, store_path):
    model, windows = (
        dt_cnt.load_policy(trained).model,
        dt_cnt.Windows(dt_cnt.open_store(store_path), 5),
    )
    hint = torch.ones(8, 5), torch.randn(8, 5, 4)
    first, second = ((*windows.batch(update, 8)[:4], hint) for update in (0, 1))
    assert_close(torch.jit.trace(model, first)(*second), model(*second))
