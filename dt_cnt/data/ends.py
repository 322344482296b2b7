"""Where episodes end, and why. Every reader of flat columns, and `write_store`, asks here."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dt_cnt.data.environment import Environment
from dt_cnt.errors import UserError

LONG = 5  # steps: episodes of one step among mostly longer ones than this are no episodes


@dataclass(frozen=True)
class Marks:
    """What a file says of each row. Each is (N,) bool, or None where it is silent."""

    terminated: np.ndarray | None = None  # the task itself ended, as Gymnasium means it
    done: np.ndarray | None = None  # the same, or its time ran out: writers differ
    timeout: np.ndarray | None = None
    last: np.ndarray | None = None  # the last row of an episode, and no other
    jump: np.ndarray | None = None  # its next observation is not the next row's observation


class Ends(NamedTuple):
    stops: np.ndarray  # (E,) exclusive
    terminated: np.ndarray  # (E,) False where time cut the episode, so the task would have gone on
    notices: tuple[str, ...] = ()
    shuffled: bool = False


def ran_out(lengths: np.ndarray, env: Environment | None, done: bool = False) -> np.ndarray:
    """Of episodes that ended for a reason not given, say which were cut by time.

    Beside the environment's limit, a greatest length that is also the commonest shows a limit. But
    if a `done` flag ends them all at one length, that is the task's own length.
    """
    if env and env.endless:
        return np.ones(len(lengths), bool)
    at_limit = lengths == ((env and env.episode_steps) or 0)
    values, counts = np.unique(lengths, return_counts=True)
    shared = counts[-1] > max(counts[:-1].max(initial=0), 1 if len(counts) == 1 else 2)
    shared = shared and values[-1] > 1 and not (done and len(values) == 1)
    return at_limit | (lengths == values[-1]) if shared else at_limit


def _lengths(flags: np.ndarray) -> np.ndarray:
    return np.diff(flags.nonzero()[0], prepend=-1)


def _goes_on(over: np.ndarray, timeout: np.ndarray, jump: np.ndarray | None, where: object) -> bool:
    """Say whether `over` only marks the steps at a goal, as in antmaze, and ends no episode."""
    repeats = (over[1:] & over[:-1]).sum()
    if not repeats:
        return False
    if jump is not None and jump.any():
        return bool(jump[over].mean() <= 0.5)
    lengths = _lengths(over | timeout)
    timed = timeout[over | timeout]
    if timeout[:-1].any() and (lengths[timed] == lengths.max()).mean() > 0.5:
        return False  # the timeouts count from the flags, so an episode did start at each
    longer = lengths[lengths > 1]
    if 2 * repeats < over.sum() or not len(longer):
        return False
    if timeout[:-1].any():
        return True
    if np.median(longer) >= LONG:
        raise UserError(
            f"In {where}, the flag of an episode's end stays true for steps on end, so it does not "
            "show where episodes end. Add an episode column, or 'timeouts'."
        )
    return False


def _at_limit(stops: np.ndarray, steps: int, limit: int) -> np.ndarray:
    stretches = pairwise([0, *stops.tolist(), steps + 1])
    return np.array([stop for a, b in stretches for stop in range(a + limit, b, limit)], np.int64)


def find_ends(marks: Marks, steps: int, env: Environment | None, where: object) -> Ends:
    said = marks.terminated, marks.done, marks.timeout, marks.last
    if all(flags is None for flags in (*said, marks.jump)):
        raise UserError(f"{where} has no 'terminals' or 'timeouts', so its episodes have no ends.")
    sure, done, timeout, last, jump = (
        np.zeros(steps, bool) if flags is None else flags for flags in (*said, marks.jump)
    )
    if marks.terminated is not None:  # then `done` adds only the ends that were no terminations
        timeout, done = timeout | (done & ~sure), np.zeros(steps, bool)
    over, notices = sure | done, []
    flagged = (over | timeout) if marks.last is None else last
    if (jump & ~flagged).sum() > max((~flagged).sum() / 2, 1):
        return Ends(np.arange(1, steps + 1), sure | (done & ~timeout), shuffled=True)
    if marks.last is None and _goes_on(over, timeout, marks.jump, where):
        flagged, sure, done = timeout, np.zeros(steps, bool), np.zeros(steps, bool)
        notices.append("Episodes go on past their terminal flags, which end none.")

    ends, limit = flagged | jump, env and env.episode_steps
    if (jump & ~flagged).any() and not timeout.any():
        ends[-1] = True  # the file flags no cut, so its last episode needs no flag either
    stops = ends.nonzero()[0] + 1
    if not (timeout[:-1].any() or jump.any() or marks.last is not None):
        if limit and len(cuts := _at_limit(stops, steps, limit)):
            stops = np.union1d(stops, cuts)
            notices.append(f"No timeout is marked, so episodes are cut at {limit:,} steps.")
        elif not limit and marks.timeout is None:
            notices.append("No timeout is marked. With --env, its step limit cuts episodes.")
    if not len(stops):
        raise UserError(" ".join([f"{where} holds no whole episode.", *notices]))
    if left := steps - stops[-1]:
        notices.append(f"The last {left:,} steps end no episode, and are left out.")

    if marks.terminated is None and marks.done is None and last.sum() > 1:
        done = last  # the file tells its episodes apart, so they ended unless time cut them
    terminated, lengths = (done & ~timeout)[stops - 1], np.diff(stops, prepend=0)
    if not timeout[:-1].any() and (marks.timeout is None or marks.last is None):
        whole = terminated | (lengths == lengths.max())
        terminated[whole] &= ~ran_out(lengths[whole], env, marks.done is not None)
    return Ends(stops, terminated | sure[stops - 1], tuple(notices))
