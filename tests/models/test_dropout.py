import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.models.fast.dropout import attend, dropout


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_keep_their_rate_and_mean_and_are_independent(rate):
    def draw():
        return dropout(torch.ones(1_000_003), rate)

    torch.manual_seed(0)
    first, second = draw(), draw()
    assert [(first == 0).float().mean(), first.mean()] == pytest.approx([rate, 1], abs=0.003)
    shifted = [first.roll(lag) for lag in (0, 1, 2, 3, 4, 128)]
    assert_close(torch.stack([*shifted, second]).corrcoef(), torch.eye(7), atol=0.005, rtol=0)
    torch.manual_seed(0)
    assert torch.equal(draw(), first)


@pytest.mark.parametrize(
    ("visible", "causal"), [(None, True), (None, False), (torch.eye(12).roll(1, 0) == 0, False)]
)
def test_attention_is_torchs_with_a_tenth_of_the_weights_dropped(visible, causal):
    torch.manual_seed(0)
    q, k = torch.randn(2, 50, 4, 12, 12, requires_grad=True)
    v = torch.eye(12).expand(50, 4, -1, -1)  # so that the output is the weights
    weights = F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal)
    found = attend(q, k, v, visible, 0.1, causal)
    expected = weights * (found != 0) / 0.9
    assert (found[weights > 0] == 0).float().mean() == pytest.approx(0.1, abs=0.01)
    assert_close(found, expected, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(found)
    ours, theirs = (torch.autograd.grad(x, (q, k), direction) for x in (found, expected))
    assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_bf16_is_torchs(causal):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 12, 8)
    with torch.autocast("cpu", torch.bfloat16):
        found = attend(q, k, v, None, 1e-9, causal)  # too low a rate to drop any
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    assert_close(found.float(), expected, atol=0.03, rtol=0)
