"""How fast the data's states move, which sets how long a plan lasts, and a critic's waves."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from dt_cnt.algos.spec import Spec
from dt_cnt.data.spaces import MASK, Nest, Spaces, leaves
from dt_cnt.data.store import Store
from dt_cnt.nn.encoders import VectorEncoder

LONG_CHUNK, MAX_CHUNK, MAX_SHORTENING = 4, 16, 4
EPISODES = 200  # that are looked at


def vector_paths(spaces: Spaces) -> list[str]:
    parts = leaves(spaces.observation.nest)
    return [path for path, part in parts if part.kind == "vector" and path != f"/{MASK}"]


def steps_to_move(store: Store, spreads: float) -> int:
    """Return the most steps over which the state moves by at most so many spreads."""
    if not (paths := vector_paths(store.spaces)):
        return 0
    sample = store.episodes(np.unique(np.linspace(0, len(store) - 1, EPISODES, dtype=int)))
    parts = (dict(leaves(episode.frames)) for episode in sample)
    rows = [np.hstack([x[p].reshape(len(x[p]), -1) for p in paths]).astype(float) for x in parts]
    spread = np.concatenate(rows).std(0)
    longest = min(MAX_CHUNK, max(map(len, rows)) - 1) if spread.any() else 0
    for lag in range(1, longest + 1):
        moves = np.concatenate([x[lag:] - x[:-lag] for x in rows])[:, spread > 0]
        if np.sqrt(np.mean((moves / spread[spread > 0]) ** 2)) > spreads:
            return lag - 1
    return longest


def fit_waves(model: nn.Module, spec: Spec, pairs: Sequence[tuple[Nest, Nest]]) -> None:
    """Give values that move slowly shorter waves, by states (B, ...) before and after a chunk.

    Otherwise a critic cannot tell apart two places that are near in spreads and far in time, as on
    the two sides of a wall. Where the state moves fast, all waves are long instead: there a policy
    has to act beyond the data, and short waves say nothing of that.
    """
    moves, long = {}, spec.model.chunk >= LONG_CHUNK
    for path in vector_paths(spec.spaces):
        steps = torch.cat([dict(leaves(b))[path] - dict(leaves(a))[path] for a, b in pairs])
        spread = spec.moments[path][1].to(steps.device)
        moves[path] = (steps / spread).square().mean(0).sqrt().flatten()
    if not (every := torch.cat(list(moves.values()))).any():
        return
    usual = every[every > 0].square().mean().sqrt()
    for part in model.modules():
        if isinstance(part, VectorEncoder) and part.frequencies is not None and part.path in moves:
            shorter = (usual / moves[part.path]).clamp(max=MAX_SHORTENING)[:, None]
            part.frequencies *= shorter if long else 1 / MAX_SHORTENING
