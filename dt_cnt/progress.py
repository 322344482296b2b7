"""Printing messages and progress: a bar on a terminal, or an occasional line in a log file."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

LOG_SECONDS = 30
_silent = False


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    global _silent
    before, _silent = _silent, silent
    try:
        yield
    finally:
        _silent = before


def say(message: str) -> None:
    """Print a message without breaking a progress bar."""
    if not _silent:
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Progress:
    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self.label, self.total, self.unit = label, total, unit
        self.note = ""
        self._first = self._done = done
        self._start = self._logged = time.monotonic()
        off = _silent or None  # with None, tqdm draws the bar only on a terminal
        self._bar = tqdm(
            desc=label, total=total, initial=done, unit=f" {unit}", leave=False, disable=off
        )

    def seconds_left(self) -> float:
        pace = (time.monotonic() - self._start) / max(self._done - self._first, 1)
        return pace * max((self.total or 0) - self._done, 0)

    def advance(self, count: int = 1) -> None:
        self._done += count
        if not self._bar.disable:
            self._bar.set_postfix_str(self.note, refresh=False)
            self._bar.update(count)
        elif time.monotonic() - self._logged > LOG_SECONDS:
            self._logged = time.monotonic()
            of = f" of {self.total:,}" if self.total else ""
            left = f"{duration(self.seconds_left())} left" if self.total else ""
            parts = [f"{self.label}: {self._done:,}{of} {self.unit}", left, self.note]
            say(", ".join(filter(None, parts)))

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
