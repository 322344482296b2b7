"""Deciding where episodes end, and whether each was terminated or truncated."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dt_cnt.data.environment import Environment
from dt_cnt.errors import UserError

MIN_TYPICAL_LENGTH = 5  # among episodes this long, many one-step episodes suggest a stuck marker


@dataclass(frozen=True)
class EndMarkers:
    """A file's end markers. Each is (N,) bool, or None if the file has no such column."""

    terminated: np.ndarray | None = None  # the task itself ended, in Gymnasium's sense
    done: np.ndarray | None = None  # terminated, or perhaps truncated: writers differ
    timeout: np.ndarray | None = None  # truncated
    last: np.ndarray | None = None  # true at exactly the last row of each episode
    jump: np.ndarray | None = None  # the row's next observation is not the next row's observation


class Ends(NamedTuple):
    stops: np.ndarray  # (E,) the row after each episode's last
    terminated: np.ndarray  # (E,) False where the episode was truncated
    notices: tuple[str, ...] = ()
    shuffled: bool = False  # the rows are in no order, so each is an episode of its own


def hit_time_limit(lengths: np.ndarray, env: Environment | None, done: bool = False) -> np.ndarray:
    """Return which episodes a time limit truncated, for data that does not say why they ended.

    The limit is the environment's. If that is unknown, or an episode is longer, it is the greatest
    length if that is also the commonest. But if a `done` marker ends every episode at one length,
    that is the task's natural length.
    """
    if env and env.endless:
        return np.ones(len(lengths), bool)
    limit = (env and env.episode_steps) or 0
    at_limit = lengths == limit
    if lengths.max() <= limit:
        return at_limit
    values, counts = np.unique(lengths, return_counts=True)
    is_limit = counts[-1] > max(counts[:-1].max(initial=0), 1 if len(counts) == 1 else 2)
    is_limit = is_limit and values[-1] > 1 and not (done and len(values) == 1)
    return at_limit | (lengths == values[-1]) if is_limit else at_limit


def _marks_goal(
    done: np.ndarray, timeout: np.ndarray, jump: np.ndarray | None, where: object
) -> bool:
    """Return whether `done` only marks the steps at a goal, as in antmaze, and ends no episode."""
    if not (repeats := (done[1:] & done[:-1]).sum()):
        return False
    if jump is not None and jump.any():
        return bool(jump[done].mean() <= 0.5)
    lengths = np.diff((done | timeout).nonzero()[0], prepend=-1)
    timed_out = timeout[done | timeout]
    if timeout[:-1].any() and (lengths[timed_out] == lengths.max()).mean() > 0.5:
        return False  # the time limit counts from each `done`, so an episode did start there
    longer = lengths[lengths > 1]
    if 2 * repeats < done.sum() or not len(longer):
        return False
    if timeout[:-1].any():
        return True
    if np.median(longer) >= MIN_TYPICAL_LENGTH:
        raise UserError(
            f"In {where}, the end marker stays true for many steps in a row, so it does not "
            "show where episodes end. Add an episode column, or 'timeouts'."
        )
    return False


def _cuts_at_limit(stops: np.ndarray, steps: int, limit: int) -> np.ndarray:
    stretches = pairwise([0, *stops.tolist(), steps + 1])
    return np.array([stop for a, b in stretches for stop in range(a + limit, b, limit)], np.int64)


def find_ends(markers: EndMarkers, steps: int, env: Environment | None, where: object) -> Ends:
    """Split rows into episodes. "Where episodes end" in docs/gymnasium.md gives the rules."""
    given = markers.terminated, markers.done, markers.timeout, markers.last
    if all(flags is None for flags in (*given, markers.jump)):
        raise UserError(f"{where} has no 'terminals' or 'timeouts', so its episodes have no ends.")
    terminal, done, timeout, last, jump = (
        np.zeros(steps, bool) if flags is None else flags for flags in (*given, markers.jump)
    )
    if markers.terminated is not None:  # then any other `done` is a truncation
        timeout, done = timeout | (done & ~terminal), np.zeros(steps, bool)
    over, notices = terminal | done, []
    flagged = (over | timeout) if markers.last is None else last
    if (jump & ~flagged).sum() > max((~flagged).sum() / 2, 1):  # most rows do not lead to the next
        return Ends(np.arange(1, steps + 1), terminal | (done & ~timeout), shuffled=True)
    if markers.last is None and _marks_goal(over, timeout, markers.jump, where):
        flagged, terminal, done = timeout, np.zeros(steps, bool), np.zeros(steps, bool)
        notices.append("Episodes go on past their terminal flags, which end none.")

    ends, limit = flagged | jump, env and env.episode_steps
    if (jump & ~flagged).any() and not timeout.any():
        ends[-1] = True  # the file marks no truncation, so its last episode needs no marker either
    stops = ends.nonzero()[0] + 1
    if not (timeout[:-1].any() or jump.any() or markers.last is not None):
        if limit and len(cuts := _cuts_at_limit(stops, steps, limit)):
            stops = np.union1d(stops, cuts)
            notices.append(f"No timeout is marked, so episodes are cut at {limit:,} steps.")
        elif not limit and markers.timeout is None:
            notices.append("No timeout is marked. With --env, its step limit cuts episodes.")
    if not len(stops):
        raise UserError(" ".join([f"{where} holds no whole episode.", *notices]))
    if left := steps - stops[-1]:
        notices.append(f"The last {left:,} steps end no episode, and are left out.")

    if markers.terminated is None and markers.done is None and last.sum() > 1:
        done = last  # episodes that are stored apart count as terminated, unless they timed out
    terminated, lengths = (done & ~timeout)[stops - 1], np.diff(stops, prepend=0)
    if not timeout[:-1].any() and (markers.timeout is None or markers.last is None):
        whole = terminated | (lengths == lengths.max())
        terminated[whole] &= ~hit_time_limit(lengths[whole], env, markers.done is not None)
    return Ends(stops, terminated | terminal[stops - 1], tuple(notices))
