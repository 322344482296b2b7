"""Linear layers that go through oneDNN, on AMD processors with AVX-512.

torch sends matrix products to MKL and convolutions to oneDNN. On these processors oneDNN is nearly
twice as fast. On Intel's it is the slower.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

WORTHWHILE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.cpu.get_capabilities()["sse4a"]  # which only AMD has
)
MIN_PRODUCTS = 20_000_000  # in smaller layers, setting oneDNN up costs what it saves


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands in for torch's function of this name."""
    if input.numel() * len(weight) < MIN_PRODUCTS:
        return F.linear(input, weight, bias)
    column = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)  # channels last: no copy
    out = F.conv2d(column, weight[..., None, None], bias)
    return out.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
