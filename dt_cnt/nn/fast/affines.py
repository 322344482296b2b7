"""The scales and shifts of all a transformer's norms, from one matrix product.

They travel with the embedding that they were made from, and each norm's `Modulation` looks its own
up there. A norm that is given any other embedding, or is changed meanwhile, computes as usual.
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


def _edits(e: Tensor, *weights: Any) -> list[object]:
    """Count each one's changes in place. Where torch keeps no count, the result equals no other."""
    if torch.compiler.is_compiling():  # a count would break the graph
        return []
    return [object() if x.is_inference() else x._version for x in (e, *weights)]


def _carrying(e: Tensor, norms: list[ConditionalLayerNorm]) -> Tensor:
    """Return a view of e. Were e itself to carry what is made from it, neither would be freed."""
    weights: list[Tensor] = [n.modulation.weight for n in norms if n.modulation is not None]
    terms: list[Tensor] = [term for norm in norms for term in (norm.weight, norm.bias)]
    product = linear.linear if eager_cpu(e) and linear.WORTHWHILE else F.linear
    parts = product(e, torch.cat(weights), torch.cat(terms)).split([len(t) for t in terms], -1)
    view: Any = e.view_as(e)
    view.affines = [
        (norm, _edits(view, weight, norm.weight, norm.bias), scale, shift)
        for norm, weight, scale, shift in zip(norms, weights, parts[::2], parts[1::2], strict=True)
    ]
    return view


def look_up(modulation: Modulation, e: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Affine:
    """Stands in for the layer's own method."""
    for norm, edits, scale, shift in getattr(e, "affines", ()):
        own = norm.modulation is modulation and norm.weight is gamma and norm.bias is beta
        if own and edits == _edits(e, modulation.weight, gamma, beta):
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
        lambda one, e: torch.cat(vars(_carrying(e, [one]))["affines"][0][2:]),
        lambda one, e: torch.cat(one.modulation.forward(e, one.weight, one.bias)),
        norm,
        e,
    )
