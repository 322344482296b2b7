"""The scales and shifts of all a transformer's norms, from one matrix product.

They travel with the embedding that they were made from, and each norm's `Modulation` looks its own
up there. A norm that is given any other embedding computes as usual.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.cnt.norms import ConditionalLayerNorm, Modulation
from dt_cnt.nn.fast import layer_norm, linear, trials
from dt_cnt.nn.fast.tracing import eager_cpu
from dt_cnt.nn.transformer import Rows, Transformer

Affine = tuple[Tensor, Tensor | None]


def _carrying(e: Tensor, norms: list[ConditionalLayerNorm]) -> Tensor:
    """Return a view of e. Were e itself to carry what is made from it, neither would be freed."""
    weight = torch.cat([norm.modulation.weight for norm in norms if norm.modulation is not None])
    terms: list[Tensor] = [term for norm in norms for term in (norm.weight, norm.bias)]
    product = linear.linear if eager_cpu(e) and linear.WORTHWHILE else F.linear
    parts = product(e, weight, torch.cat(terms)).split([len(term) for term in terms], -1)
    view: Any = e.view_as(e)
    view.affines = [(norm, *parts[2 * i : 2 * i + 2]) for i, norm in enumerate(norms)]
    return view


def look_up(modulation: Modulation, e: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Affine:
    """Stands in for the layer's own method."""
    for norm, scale, shift in getattr(e, "affines", ()):
        if norm.modulation is modulation and norm.weight is gamma and norm.bias is beta:
            return scale, shift
    return type(modulation).forward(modulation, e, gamma, beta)


def forward(
    transformer: Transformer,
    norms: list[ConditionalLayerNorm],
    x: Tensor,
    e: Tensor | None,
    rows: Rows,
    rows_e: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Stands in for the transformer's own method."""
    layers = [layer for norm in norms for layer in (norm, norm.modulation)]
    # Since `accelerate`, one may have been folded away, or been given a hook.
    changed = any(one is None or trials.hooked(one) for one in layers)
    if transformer.training and e is not None and e is rows_e and not changed:
        compiled = layer_norm.carrying(e, norms)  # which is faster still, where it can run
        e = rows_e = _carrying(e, norms) if compiled is None else compiled
    return type(transformer).forward(transformer, x, e, rows, rows_e, *args, **kwargs)


def agrees(norm: ConditionalLayerNorm) -> bool:
    """Say whether this file computes what the layer does. After an edit to it, it may not."""
    if type(norm.modulation) is not Modulation or "forward" in vars(norm.modulation):
        return False
    e = torch.randn(3, norm.modulation.weight.shape[1], generator=torch.Generator().manual_seed(0))
    return trials.agree(
        lambda one, e: torch.cat(vars(_carrying(e, [one]))["affines"][0][1:]),
        lambda one, e: torch.cat(one.modulation.forward(e, one.weight, one.bias)),
        norm,
        e,
    )
