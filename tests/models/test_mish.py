import torch
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt.models.fast.mish import mish


def test_values_and_gradients_are_torchs_even_where_an_exponential_would_overflow():
    x = torch.cat([torch.linspace(-30, 30, 2001), torch.tensor([-1e30, -200, 200, 1e30])])
    weights = torch.linspace(-1, 1, len(x))
    ours, plain = mish(x.requires_grad_()), F.mish(x.double()).float()
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(y @ weights, x) for y in (ours, plain)))
