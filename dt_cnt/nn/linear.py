"""Linear layers that go through oneDNN, on AMD processors with AVX-512.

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
PACKED_FOR_ROWS = 900  # ten games of the paper preset; any other number of rows works too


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


class FrozenLinear:
    """A layer without gradients, its weight laid out as the matrix product reads it fastest."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.bias = bias
        large = PACKED_FOR_ROWS * weight.numel() >= MIN_PRODUCTS
        self.packed = WORTHWHILE and large and weight.is_cpu and weight.dtype == torch.float32
        if self.packed:  # with the operators that torch.compile uses for frozen layers
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS)
        else:
            self.weight = weight.t().contiguous()

    def __call__(self, x: Tensor, room: Tensor) -> Tensor:
        """Return the output for x (N, C), which may be in `room`."""
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return torch.addmm(self.bias, x, self.weight, out=room)

    def add_to(self, total: Tensor, x: Tensor) -> None:
        if self.packed:
            total += self(x, total)
        else:
            total.addmm_(x, self.weight).add_(self.bias)
