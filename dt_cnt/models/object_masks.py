"""Connected pieces of small binary masks, computed for many masks at once.

A mask (..., rows, columns) is held as one integer (..., rows) for each row, with a bit for each
column. One integer operation then acts on a whole row.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

REACH = 6  # pixels that a flood fill travels


def _bits(columns: int, device: torch.device) -> Tensor:
    return 2 ** torch.arange(columns, dtype=torch.int32, device=device)


def packed(weights: Tensor) -> Tensor:
    """Return the mask of the nonzero weights (..., rows, columns), which are whole numbers."""
    return (weights.clamp(max=1) @ _bits(weights.shape[-1], weights.device).float()).int()


def masked(weights: Tensor, mask: Tensor) -> Tensor:
    return (mask[..., None] & _bits(weights.shape[-1], mask.device)).clamp_(max=1) * weights


def connected(mask: Tensor, seeds: Tensor) -> Tensor:
    """Flood fill: return the part of the mask that is joined to the seeds, also diagonally."""
    # With the rows first, and an empty row at each end, a shift by one row is a contiguous slice.
    filled, mask = (F.pad(x, (1, 1)).movedim(-1, 0).contiguous() for x in (seeds & mask, mask))
    for _ in range(REACH):
        wider = filled | filled * 2 | filled >> 1
        filled = (wider | wider.roll(1, 0) | wider.roll(-1, 0)) & mask
    return filled[1:-1].movedim(0, -1)
