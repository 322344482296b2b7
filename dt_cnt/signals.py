"""Handling Ctrl-C and SIGTERM, so that both run clean-up code and neither interrupts an update."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

ECHO_SECONDS = 1  # signals this close are one Ctrl-C, passed on by a terminal and a launcher
NOTICE = b"dt-cnt: Stopping after the current step. Send another signal to stop at once.\n"


class Terminated(KeyboardInterrupt):
    """SIGTERM arrived."""


class Abandoned(KeyboardInterrupt):
    """A second signal arrived. The last checkpoint is intact, because writes are atomic."""


def stop(number: int, frame: FrameType | None = None) -> None:
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()  # only it receives signals
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def stoppable() -> Iterator[None]:
    """Make SIGTERM raise, as Ctrl-C does, so that clean-up code runs."""
    with _handled_by(stop):
        yield


@contextmanager
def uninterrupted() -> Iterator[list[int]]:
    """Delay the first signal until the block ends; a second raises. Yield the delayed signals."""
    held: list[int] = []
    times: list[float] = []

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)
        times.append(time.monotonic())
        if times[-1] - times[0] > ECHO_SECONDS:
            raise Abandoned
        if frame is not None and len(held) == 1:
            os.write(2, NOTICE)

    with _handled_by(hold):
        yield held
    if held:  # pass it to the outer handler, which may delay it again
        outer = signal.getsignal(held[0])
        if callable(outer):
            outer(held[0], None)
        else:
            signal.raise_signal(held[0])
