import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dt_cnt.nn import linear
from dt_cnt.nn.frozen import FrozenTransformer
from dt_cnt.nn.transformer import Layout, Transformer


@given(st.integers(1, 4), st.integers(1, 12), st.integers(2, 3), st.integers(1, 3), st.booleans())
@torch.no_grad()
def test_it_equals_the_transformer_on_each_example_alone(count, steps, run, layers, conditional):
    torch.manual_seed(0)
    transformer = Transformer(Layout(8, layers, 2, 32, 0.0), 5 * conditional).double()
    for parameter in transformer.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    x, e = torch.randn(count, steps * run, 8).double(), torch.randn(count, steps, 5).double()
    frozen, row = FrozenTransformer(transformer), steps * run - 2
    found = frozen(x.clone(), frozen.affines(e) if conditional else None, row)
    alone = zip(x.split(1), e.split(1), strict=True)
    expected = [transformer(a, b, slice(row, row + 1), b[:, -1:])[:, 0] for a, b in alone]
    assert_close(found, torch.cat(expected))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("rows", [1, 7, 2000])
@torch.no_grad()
def test_a_layer_packed_for_onednn_equals_the_plain_one(rows, monkeypatch):
    monkeypatch.setattr(linear, "WORTHWHILE", True)
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)
    torch.manual_seed(0)
    plain, x, total = torch.nn.Linear(24, 40), torch.randn(rows, 24), torch.ones(rows, 40)
    packed = linear.FrozenLinear(plain.weight, plain.bias)
    assert packed.weight.is_mkldnn
    assert_close(packed(x, torch.empty(rows, 40)), plain(x))
    packed.add_to(total, x)
    assert_close(total, 1 + plain(x))
