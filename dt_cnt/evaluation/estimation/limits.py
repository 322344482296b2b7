"""The limits that logged values run into: those of the task, and those of a sensor."""

import numpy as np

FITTED_ROWS, ROWS_PER_WEIGHT = 5000, 10
# How far past a limit a fit must point: in its own errors, and in the column's spread.
CLEAR_ERRORS, CLEAR_SPREADS = 3, 0.01


class Limits:
    """What the values of rows can be: whole numbers, or within walls that the logs run into."""

    def __init__(self, rows: np.ndarray) -> None:
        low, high, often = rows.min(0), rows.max(0), max(2, len(rows) // 1000)
        # An end that is no wall may be passed, so that a policy that goes on is seen to leave.
        self.low = low - (high - low) / 2 * ((rows == low).sum(0) < often)
        self.high = high + (high - low) / 2 * ((rows == high).sum(0) < often)
        self.whole = (rows % 1 == 0).all(0)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.where(self.whole, rows.round(), rows).clip(self.low, self.high)

    def reached(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray((rows <= self.low) | (rows >= self.high))


def uncapped(
    states: np.ndarray, actions: np.ndarray, changes: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the states and their changes, with what saturated sensors cut off put back.

    A speed that is logged up to 10 still shows in how far its position moves. So a column with a
    wall is fitted, away from that, to each step's action and the other columns' changes around it.
    If at the wall the fit points clearly past it, the wall is the sensor's, and not the task's.
    """
    limits = Limits(states)
    at_wall = limits.reached(states)
    walled, beyond = at_wall.any(0), np.zeros_like(states)
    moves = changes[:, ~walled]
    # The action that led there is no clue: it tells where a value would be without the wall.
    clues = np.hstack([np.roll(moves, 1, 0), moves, actions, np.ones((len(moves), 1))])
    known = (times > 0) & ~np.isnan(changes[:, 0])
    for column in np.flatnonzero(walled & ~limits.whole):
        values, cut = states[:, column], at_wall[:, column]
        free = np.flatnonzero(known & ~cut)
        if len(free) < ROWS_PER_WEIGHT * clues.shape[1] or not (known & cut).any():
            continue
        free = free[:: -(-len(free) // FITTED_ROWS)]
        fitted = clues @ np.linalg.lstsq(clues[free], values[free])[0]
        outward = np.where(values == limits.high[column], 1, -1)
        past = np.where(known, outward * (fitted - values), np.nan)
        clear = max(CLEAR_ERRORS * past[free].std(), CLEAR_SPREADS * values.std())
        if np.nanmedian(past[cut]) > clear:
            beyond[cut, column] = (outward * past.clip(min=0))[cut]
    # Nothing tells of an episode's first and last states. A change from or to those is unknown.
    unknown = beyond.any(0) & limits.reached(states + changes)
    last = np.roll(times == 0, -1)[:, None]
    after = np.where(last, np.where(unknown, np.nan, 0), np.roll(beyond, -1, 0))
    return states + np.nan_to_num(beyond), changes + after - beyond
