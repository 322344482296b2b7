"""The bounds of logged values, and the recovery of values that a saturated sensor clipped."""

import numpy as np

FITTED_ROWS, ROWS_PER_WEIGHT = 5000, 10
# A sensor is saturated if the regression passes its bound by this many residual stds, and also by
# this share of the column's std.
RESIDUAL_STDS, COLUMN_STDS = 3, 0.01


class Limits:
    """Clips rows (N, D) to the bounds of the logs, and rounds the columns that hold integers."""

    def __init__(self, rows: np.ndarray) -> None:
        low, high, often = rows.min(0), rows.max(0), max(2, len(rows) // 1000)
        # An extreme that is rarely hit is no hard bound. It is widened so that a policy can leave.
        self.low = low - (high - low) / 2 * ((rows == low).sum(0) < often)
        self.high = high + (high - low) / 2 * ((rows == high).sum(0) < often)
        self.integer = (rows % 1 == 0).all(0)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.where(self.integer, rows.round(), rows).clip(self.low, self.high)

    def reached(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray((rows <= self.low) | (rows >= self.high))


def unclipped(
    states: np.ndarray, actions: np.ndarray, changes: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the states and their changes (N, D), with the values of saturated sensors restored.

    A speed that is clipped at 10 still shows in how far the position moves. So we regress each
    bounded column, on its unclipped rows, on the action and the other columns' changes. If the fit
    clearly passes the bound on the clipped rows, the bound is the sensor's and not the task's.
    """
    limits = Limits(states)
    at_bound = limits.reached(states)
    bounded, excess = at_bound.any(0), np.zeros_like(states)
    moves = changes[:, ~bounded]
    # The previous action is left out, since it would predict past a real bound too.
    inputs = np.hstack([np.roll(moves, 1, 0), moves, actions, np.ones((len(moves), 1))])
    known = (times > 0) & ~np.isnan(changes[:, 0])
    for column in np.flatnonzero(bounded & ~limits.integer):
        values, clipped = states[:, column], at_bound[:, column]
        free = np.flatnonzero(known & ~clipped)
        if len(free) < ROWS_PER_WEIGHT * inputs.shape[1] or not (known & clipped).any():
            continue
        free = free[:: -(-len(free) // FITTED_ROWS)]
        fitted = inputs @ np.linalg.lstsq(inputs[free], values[free])[0]
        outward = np.where(values == limits.high[column], 1, -1)
        overshoot = np.where(known, outward * (fitted - values), np.nan)
        threshold = max(RESIDUAL_STDS * overshoot[free].std(), COLUMN_STDS * values.std())
        if np.nanmedian(overshoot[clipped]) > threshold:
            excess[clipped, column] = (outward * overshoot.clip(min=0))[clipped]
    # An episode's first and last states cannot be restored, so changes that touch them become NaN.
    unknown = excess.any(0) & limits.reached(states + changes)
    last = np.roll(times == 0, -1)[:, None]
    next_excess = np.where(last, np.where(unknown, np.nan, 0), np.roll(excess, -1, 0))
    return states + np.nan_to_num(excess), changes + next_excess - excess
