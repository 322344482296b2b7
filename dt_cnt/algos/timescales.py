"""How fast the data's states change. That sets a chunk's length, and the Fourier frequencies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from dt_cnt.data.episode import Episode
from dt_cnt.data.spaces import MASK, Nest, Space, Spaces, leaves
from dt_cnt.data.store import Store
from dt_cnt.models.encoders import VectorEncoder
from dt_cnt.models.spec import Spec

LONG_CHUNK, MAX_CHUNK, MAX_FREQUENCY_FACTOR = 4, 16, 4
EPISODES = 200  # at most this many episodes are examined
JUMP = 0.75  # a value changes suddenly if, whenever it moves, it moves by this many stds
MIN_CHANGES, CLEAR_ERRORS = 5, 4  # the changes, and the standard errors, that show a reaction


def vector_paths(spaces: Spaces) -> list[str]:
    parts = leaves(spaces.observation.nest)
    return [path for path, part in parts if part.kind == "vector" and path != f"/{MASK}"]


def _sample(store: Store) -> list[Episode]:
    chosen = np.unique(np.linspace(0, len(store) - 1, EPISODES, dtype=int))
    return list(store.episodes(chosen, images=False))


def _sudden_changes(space: Space, steps: list[np.ndarray]) -> np.ndarray:
    """Mark the steps (N, values) at which a category changes, or a value that moves only in jumps.

    `steps` has an array for each episode, whose first step is never marked.
    """
    rows = [x.reshape(len(x), -1).astype(float) for x in steps]
    changes = np.concatenate([np.diff(x, axis=0, prepend=x[:1]) for x in rows])
    moved = np.nan_to_num(changes) != 0
    if space.n:
        return moved
    typical = np.sqrt(np.nansum(changes**2, 0) / moved.sum(0).clip(min=1))
    return np.asarray(moved[:, typical > JUMP * np.nanstd(np.concatenate(rows), 0)])


def steps_to_react(store: Store, longest: int) -> int:
    """Return the longest chunk, up to `longest`, that reacts to sudden changes as the data does.

    That is 1 where the action changes with a traffic light, and 3 where it does two steps later.
    """
    if longest <= 1:
        return longest
    sample, switches = _sample(store), []
    for path, part in leaves(store.spaces.observation.nest):
        if part.kind != "image":
            switches.append(_sudden_changes(part, [dict(leaves(e.frames))[path] for e in sample]))
    actions = np.concatenate([e.actions.reshape(len(e), -1) for e in sample]).astype(float)
    times = np.concatenate([np.arange(len(e)) for e in sample])
    for lag in range(longest - 1 if switches else 0):
        rows = np.flatnonzero(times[lag:] > lag)  # with a step before, and `lag` steps after
        change = np.square(actions[rows + lag] - actions[rows - 1])
        change = (change > 0).astype(float) if store.spaces.action.n else change
        switched = np.hstack(switches)[rows]
        counts = np.stack([switched.sum(0), (~switched).sum(0)])[..., None]
        totals = np.stack([switched.T @ change, (~switched).T @ change])
        after, otherwise = totals / counts.clip(min=1)  # (values, action dimensions)
        error = change.std(0) / np.sqrt(counts[0].clip(min=1)) if len(rows) else 0
        clear = after > np.maximum(2 * otherwise, otherwise + CLEAR_ERRORS * error)
        if (clear & (counts.min(0) >= MIN_CHANGES)).any():
            return lag + 1
    return longest


def steps_to_move(store: Store, stds: float) -> int:
    """Return the most steps over which the state moves by at most `stds` standard deviations."""
    if not (paths := vector_paths(store.spaces)):
        return 0
    parts = (dict(leaves(episode.frames)) for episode in _sample(store))
    rows = [np.hstack([x[p].reshape(len(x[p]), -1) for p in paths]).astype(float) for x in parts]
    std = np.nanstd(np.concatenate(rows), 0)
    longest = min(MAX_CHUNK, max(map(len, rows)) - 1) if std.any() else 0
    for lag in range(1, longest + 1):
        moves = np.concatenate([x[lag:] - x[:-lag] for x in rows])[:, std > 0]
        if np.sqrt(np.nanmean((moves / std[std > 0]) ** 2)) > stds:
            return lag - 1
    return longest


def scale_fourier_features(
    model: nn.Module, spec: Spec, pairs: Sequence[tuple[Nest, Nest]]
) -> None:
    """Raise the frequencies for values that change slowly, given states before and after a chunk.

    Otherwise a critic cannot tell apart two states that are close in value but many steps apart, as
    on the two sides of a wall. With short chunks all frequencies are lowered instead: the policy
    must then act beyond the data, where high frequencies do not generalise.
    """
    moves, long = {}, spec.model.chunk >= LONG_CHUNK
    for path in vector_paths(spec.spaces):
        steps = torch.cat([dict(leaves(b))[path] - dict(leaves(a))[path] for a, b in pairs])
        std = spec.moments[path][1].to(steps.device)
        moves[path] = (steps / std).square().mean(0).sqrt().flatten()
    if not (every := torch.cat(list(moves.values()))).any():
        return
    typical = every[every > 0].square().mean().sqrt()
    for part in model.modules():
        if isinstance(part, VectorEncoder) and part.frequencies is not None and part.path in moves:
            factor = (typical / moves[part.path]).clamp(max=MAX_FREQUENCY_FACTOR)[:, None]
            part.frequencies *= factor if long else 1 / MAX_FREQUENCY_FACTOR
