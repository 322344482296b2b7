"""Large linear layers as 1x1 convolutions, on AMD processors with AVX-512.

torch sends matrix products to MKL and convolutions to oneDNN. On these processors oneDNN is nearly
twice as fast. On Intel's it is the slower.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WORTHWHILE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.cpu.get_capabilities()["sse4a"]  # which only AMD has
)
MIN_PRODUCTS = 20_000_000  # in smaller layers, setting oneDNN up costs what it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    eager_cpu = x.is_cpu and not torch.compiler.is_compiling()
    if not (WORTHWHILE and eager_cpu and x.numel() * len(weight) >= MIN_PRODUCTS):
        return F.linear(x, weight, bias)
    column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # channels last, so no copy
    out = F.conv2d(column, weight[..., None, None], bias)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
