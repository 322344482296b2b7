"""Ctrl-C and SIGTERM: both unwind the program, and neither lands in the middle of an update."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

ECHO_SECONDS = 1  # a terminal and a launcher may each pass one Ctrl-C on
NOTICE = b"dt-cnt: Stopping after the work in hand. Another signal gives that up.\n"


class Terminated(KeyboardInterrupt):
    """SIGTERM arrived."""


class Abandoned(KeyboardInterrupt):
    """A second signal arrived. The last checkpoint stands, as every file is written atomically."""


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
    """Hold a signal back until the block has ended, but not a second. Yield those held."""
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
    if held:  # it goes to the handler outside, which may hold it in turn
        outer = signal.getsignal(held[0])
        if callable(outer):
            outer(held[0], None)
        else:
            signal.raise_signal(held[0])
