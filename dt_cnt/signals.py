"""Ctrl-C and SIGTERM: both unwind the program, and neither lands in the middle of an update."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

NOTICE_SECONDS = 0.3  # a stop that takes less needs no notice
GRACE_SECONDS = 2  # for a checkpoint: a terminal and a launcher may each pass one Ctrl-C on
NOTICE = (
    b"dt-cnt: Stopping when the work in hand allows. A second signal stops it now, and the last "
    b"checkpoint stands.\n"
)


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
    if held:  # it goes to the handler outside, which may hold it in turn
        outer = signal.getsignal(held[0])
        if callable(outer):  # directly, or `watched` would count a second signal
            outer(held[0], None)
        else:
            signal.raise_signal(held[0])


def _watch(signals: socket.socket, done: threading.Event) -> None:
    def arrival() -> int:
        """Return the next stop signal's number, or 0 once the socket has been closed."""
        while (byte := signals.recv(1)) and byte[0] not in (signal.SIGINT, signal.SIGTERM):
            pass
        return byte[0] if byte else 0

    if arrival() and not done.wait(NOTICE_SECONDS):
        with suppress(OSError):
            os.write(2, NOTICE)
        if (number := arrival()) and not done.wait(GRACE_SECONDS):
            os._exit(128 + number)  # every file is written atomically


@contextmanager
def watched() -> Iterator[None]:
    """Answer the first signal with a notice, and end the process on the second.

    Python runs its handlers only between calls, and one call into torch can last minutes. But it
    writes each signal's number to a socket at once, so a thread can read it there.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    (reader, writer), done = socket.socketpair(), threading.Event()
    with reader, writer:
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        thread = threading.Thread(target=_watch, args=(reader, done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            done.set()
            writer.shutdown(socket.SHUT_WR)
            thread.join()
