"""Muon (Jordan et al. 2024) for the hidden matrices, and AdamW for all else.

torch's own Muon takes no convolutions, and computes in bf16, which is slow on most CPUs.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

COEFFICIENTS = 3.4445, -4.7750, 2.0315  # Jordan's quintic
ITERATIONS = 5
ADAM_SIZE = 0.2  # of a typical AdamW step, so that both share one rate (Liu et al. 2025)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring the singular values of wide matrices (N, rows, columns) close to 1.

    Newton and Schulz's steps run on the small Gram matrix, so the long side is used only twice.
    """
    a, b, c = COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    gram, product = x @ x.mT, None
    for left in reversed(range(ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ x


class Muon(torch.optim.AdamW):
    """A group with "muon" set takes Muon's step, with betas[0] as its momentum.

    A weight with three axes is a stack of matrices.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("muon"):
                self._muon_step(group)

    def _muon_step(self, group: dict[str, Any]) -> None:
        rate, momentum = group["lr"], group["betas"][0]
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not (state := self.state[weight]):  # AdamW looks for a step when it loads a state
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            average = state["momentum"].lerp_(weight.grad, 1 - momentum)
            ahead = weight.grad.lerp(average, momentum)  # Nesterov's
            stack = ahead if ahead.ndim == 3 else ahead.flatten(1)[None]
            wide = stack.mT if stack.shape[1] > stack.shape[2] else stack
            by_shape[wide.shape].append((weight, wide))
        for (count, rows, columns), pairs in by_shape.items():
            steps = orthogonalised(torch.cat([wide for _, wide in pairs])).split(count)
            for (weight, _), step in zip(pairs, steps, strict=True):
                upright = weight.shape[1 if weight.ndim == 3 else 0] == rows
                step = (step if upright else step.mT).reshape(weight.shape)
                weight.mul_(1 - rate * group["weight_decay"])
                weight.add_(step, alpha=-rate * ADAM_SIZE * math.sqrt(columns))
