"""Converting the data's units to a model's, so that scaling or shifting a column has no effect."""

import numpy as np
import torch
from torch import Tensor

from dt_cnt.data.spaces import MASK, Space, Spaces, leaves
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError

FAR = 256  # a value this many ranges from zero keeps under 16 bits of its variation in float32
Moments = tuple[Tensor, Tensor]  # the mean and the standard deviation
Range = tuple[tuple[float, ...], tuple[float, ...]]  # each action's centre and half-range


def as_tensor(space: Space, steps: np.ndarray) -> Tensor:
    """Convert steps to a model's input: uint8 images, float32 vectors, or indices from 0."""
    if space.kind == "discrete":
        return torch.tensor(space.indices(np.asarray(steps)), dtype=torch.int64)
    if space.kind == "image":
        return torch.tensor(space.shrunk(np.asarray(steps, np.uint8)))
    kind = torch.float64 if space.origin else torch.float32
    return in_model_form(space, torch.tensor(steps, dtype=kind))


def in_model_form(space: Space, steps: Tensor) -> Tensor:
    """Fill the missing values of vectors (N, ...), subtract the origin, and append indicators."""
    if space.fill:
        missing = steps.isnan()
        steps = torch.where(missing, steps.new_tensor(space.fill).view(steps.shape[1:]), steps)
    if space.origin:
        steps = (steps - steps.new_tensor(space.origin).view(steps.shape[1:])).float()
    if space.fill:
        shape = len(steps), *(space.shape or (1,))
        return torch.cat([steps.view(shape), missing.view(shape).float()], -1)
    return steps


def _with_origin(space: Space, blocks: list[np.ndarray], before: Space | None) -> Space:
    """Set an origin for the values that are far from zero. Reuse that of `before` if it is near."""
    values = np.concatenate(blocks).astype(float).reshape(-1, space.size)
    middle, limit = (values.max(0) + values.min(0)) / 2, FAR * np.ptp(values, axis=0)
    previous = np.array(before.origin if before and len(before.origin) == space.size else 0.0)
    origin = np.where((np.abs(middle - previous) > limit) & (limit > 0), middle, previous)
    return space.model_copy(update={"origin": tuple(origin.tolist()) if origin.any() else ()})


def _fitted_observation(store: Store, space: Space, before: Space | None, path: str = "") -> Space:
    if space.kind == "dict":
        parts = {
            key: _fitted_observation(store, part, before and before.parts.get(key), f"{path}/{key}")
            for key, part in space.parts.items()
        }
        return space.model_copy(update={"parts": parts})
    if space.kind != "vector":
        return space
    ranges, sums, counts = [], np.zeros(space.shape), np.zeros(space.shape)
    gaps = dict(leaves(store.spaces.observation.nest))[path].gaps
    for block in store.observations(path, np.arange(store.steps)):
        ranges.append(np.stack([np.fmin.reduce(block), np.fmax.reduce(block)]))
        if gaps:
            sums, counts = sums + np.nansum(block, 0, float), counts + (~np.isnan(block)).sum(0)
    if gaps:  # a missing value is replaced by the mean of its column
        means = sums / np.maximum(counts, 1)
        ranges = [np.where(np.isnan(ends), means, ends) for ends in ranges]
        space = space.model_copy(update={"gaps": True, "fill": tuple(np.ravel(means).tolist())})
    elif before and len(before.fill) == space.size:  # the earlier model expects the indicators
        space = space.model_copy(update={"gaps": True, "fill": before.fill})
    return _with_origin(space, ranges, before)


def _within_the_data(actions: np.ndarray, space: Space, unlogged: bool) -> Space:
    """Restrict an action space that no environment declares to the logged choices or range.

    `unlogged` adds the integers between the choices. Floats that are 0, 1, 2, ... are choices.
    """
    if space.names or space.combinations:
        return space
    values = np.unique(actions) if space.n or space.size == 1 else np.zeros(0)
    if space.n or (len(values) > 1 and np.array_equal(values, np.arange(len(values)))):
        if unlogged and not (values % 1).any():
            values = np.arange(values[0], values[-1] + 1)
        return Space.of_choices(values, "action")
    low, high = (tuple(end(0).ravel().astype(float).tolist()) for end in (actions.min, actions.max))
    return space.model_copy(update={"low": low, "high": high})


def fitted(store: Store, spaces: Spaces, before: Spaces | None, unlogged: bool = False) -> Spaces:
    """Fit the spaces to the data. `before` has those of the model that training starts from."""
    action = spaces.action
    if not spaces.declared:
        action = _within_the_data(store.actions, action, unlogged)
    if action.n and (mask := spaces.observation.parts.get(MASK)):
        numbers = not (spaces.declared or action.names or action.combinations)
        if numbers and np.isin(action.choices(), range(mask.size)).all():  # some may be unlogged
            action = Space(kind="discrete", n=mask.size)
        if mask.shape != (action.n,):
            raise UserError(f"The {MASK} of {store.path} is {mask}, but its actions are {action}.")
    if action.kind == "vector":
        action = _with_origin(action, [store.actions], before.action if before else None)
    previous = before.observation if before else None
    observation = _fitted_observation(store, spaces.observation, previous)
    return spaces.model_copy(update={"observation": observation, "action": action})


def moments(column: Tensor) -> Moments:
    """Return the mean and std. A constant has an infinite std, so it is standardised to 0."""
    std, mean = torch.std_mean(column, 0, correction=0)
    return mean.cpu(), std.masked_fill(column.amin(0) == column.amax(0), torch.inf).cpu()


def bounds(space: Space) -> tuple[Tensor, Tensor]:
    """Return a continuous action's lower and upper bounds, minus its origin."""
    low, high = (
        torch.tensor([sign * torch.inf if x is None else x for x in end], dtype=torch.float64)
        for sign, end in ((-1, space.low), (1, space.high))
    )
    origin = torch.tensor(space.origin or 0, dtype=torch.float64)
    return (low - origin).float(), (high - origin).float()


def range_of_data(space: Space, actions: Tensor, before: Range | None, slack: float) -> Range:
    """Return the range of the logged actions (N, A). The earlier range `before` is kept where they
    fill at least a tenth of it, and overshoot it by at most `slack` half-ranges."""
    low, high = (end.double() for end in actions.clamp(*bounds(space)).aminmax(dim=0))
    centre, half = (high + low) / 2, (high - low) / 2
    if before and len(before[0]) == len(centre):
        old_centre, old_half = torch.tensor(before, dtype=torch.float64)
        inside = (centre - old_centre).abs() + half <= (1 + slack) * old_half
        reusable = inside & ((10 * half >= old_half) | (half == 0))
        centre, half = old_centre.where(reusable, centre), old_half.where(reusable, half)
    return tuple(centre.tolist()), tuple(half.tolist())


def range_of_bounds(space: Space, actions: Tensor) -> Range:
    """Return the range of the space's bounds, or the mean ± one std where it is unbounded."""
    (mean, std), (low, high) = moments(actions), bounds(space)
    std, bounded = std.where(std.isfinite() & (std > 1e-6 * mean.abs()), 1), (high - low).isfinite()
    half = ((high - low) / 2).where(high > low, 1).where(bounded, std)
    return tuple(((low + high) / 2).where(bounded, mean).tolist()), tuple(half.tolist())
