"""Ctrl-C and SIGTERM: both unwind the program, and neither lands in the middle of an update."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class Terminated(KeyboardInterrupt):
    """SIGTERM arrived."""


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
    """Hold both signals back until the block has ended. Yield the list of those held."""
    held: list[int] = []
    with _handled_by(lambda number, frame: held.append(number)):
        yield held
    if held:
        signal.raise_signal(held[0])  # to the handler outside, which may hold it in turn
