import pytest
import torch
from torch.testing import assert_close

from dt_cnt.nn.fast import attention, play


@pytest.fixture(autouse=True)
def _at_any_size(kernels, monkeypatch):
    monkeypatch.setattr(attention, "MIN_VALUES", 0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def plain(q, k, v):
    q, k, v = q.double(), k.double(), v.double()
    hidden = torch.ones(q.shape[2], q.shape[2]).triu(1) > 0
    scores = (q @ k.mT / q.shape[3] ** 0.5).masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1) @ v).float()


def assert_is_plain_attention(size):
    for tokens in 1, 5, 16, 17, 33, 64, 90, attention.MAX_TOKENS:
        as_in_a_block = torch.randn(2, tokens, 3, 3, size).permute(2, 0, 3, 1, 4)
        by_head = torch.randn(3, 2, 3, tokens, size)
        shared = torch.randn(3, 1, 1, tokens, 2 * size)[..., ::2].expand(-1, 2, 3, -1, -1)
        for q, k, v in as_in_a_block, by_head, shared:
            assert_close(attention.causal(q, k, v), plain(q, k, v), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("size", [5, 16])
def test_it_is_plain_attention_in_any_layout(size, threads):
    assert_is_plain_attention(size)


def test_with_vectors_of_the_other_width(other_vectors):
    assert_is_plain_attention(16)


def test_scores_far_apart_neither_overflow_nor_reach_back():
    q, k, v = torch.randn(3, 2, 3, 40, 16)
    k = k * torch.logspace(0, 4, 40)[:, None]  # so that hidden keys have the largest scores
    assert_close(attention.causal(q, k, v), plain(q, k, v), atol=1e-3, rtol=0)


def test_nan_in_a_key_reaches_the_queries_that_see_it():
    q, k, v = torch.randn(3, 1, 1, 40, 16)
    k[0, 0, 20, 3] = torch.nan
    assert (
        attention.causal(q, k, v).isnan().any(-1).flatten().tolist() == [False] * 20 + [True] * 20
    )


def test_it_leaves_other_cases_to_torch():
    q, k, v = torch.randn(3, 2, 3, 40, 16)
    assert attention.causal(q.double(), k.double(), v.double()) is None
    assert attention.causal(q, k[:, :1], v[:, :1]) is None
    assert attention.causal(*torch.randn(3, 1, 1, attention.MAX_TOKENS + 1, 16)) is None
    with torch.enable_grad():
        assert attention.causal(q, k, v) is None
    assert_close(play.attend(q, k, v, None, 0.0, is_causal=True, scale=1), plain(4 * q, k, v))


def test_play_does_without_a_compiler(no_compiler):
    q, k, v = torch.randn(3, 2, 3, 40, 16)
    assert attention.causal(q, k, v) is None
    assert_close(play.attend(q, k, v, None, 0.0, is_causal=True), plain(q, k, v))
