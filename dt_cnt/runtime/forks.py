"""Sharing work among forked processes.

Each has its own pipe, so any can be killed at any moment. The workers of `multiprocessing.Pool`
share a lock, and a pool that is ended while one of them sends a result never closes.
"""

import itertools
import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, TypeVar

from dt_cnt.errors import UserError

T = TypeVar("T")
AHEAD = 4  # items under way for each process, since their lengths differ


def allowed() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def _serve(function: Callable[..., object], pipe: Connection, parents: list[Connection]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the parent stops, and ends this process
    for parent in parents:
        parent.close()  # or a killed parent would go unnoticed
    with suppress(EOFError, ConnectionError):
        while True:
            args = pipe.recv()
            try:
                answer = function(*args)
            except Exception as error:
                answer = error
            pipe.send(answer)


@contextmanager
def _forked(functions: Sequence[Callable[..., object]]) -> Iterator[dict[Connection, BaseProcess]]:
    """Start a process for each function, which calls it with the arguments that are sent."""
    context = multiprocessing.get_context("fork")
    started: dict[Connection, BaseProcess] = {}
    with ExitStack() as stack:
        for function in functions:
            ours, theirs = context.Pipe()
            args = function, theirs, [*started, stack.enter_context(ours)]
            with theirs:
                started[ours] = process = context.Process(target=_serve, args=args, daemon=True)
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield started


def _ask(pipes: Sequence[Connection], *args: object) -> list[Any]:
    try:
        for pipe in pipes:
            pipe.send(args)
        answers = [pipe.recv() for pipe in pipes]
    except (EOFError, OSError):  # the second, if it was in the middle of an answer
        raise UserError("A worker process was killed, perhaps for lack of memory.") from None
    for answer in answers:
        if isinstance(answer, Exception) and not isinstance(answer, StopIteration):
            raise answer
    return answers


def in_rounds(jobs: Sequence[Iterator[T]]) -> Generator[list[T], None, None]:
    """Yield the next item of each job that has one, until none has. Close it to end them early."""
    with _forked([partial(next, job) for job in jobs]) as started:
        pipes = list(started)
        while True:
            answers = zip(pipes, _ask(pipes), strict=True)
            items = {pipe: item for pipe, item in answers if not isinstance(item, StopIteration)}
            if not (pipes := list(items)):
                return
            yield list(items.values())


def in_order(function: Callable[[int], T], processes: int) -> Generator[T, None, None]:
    """Yield function(0), function(1) and so on, until it is closed."""
    idle: SimpleQueue[Connection] = SimpleQueue()

    def call(index: int) -> T:
        pipe = idle.get()
        try:
            return _ask([pipe], index)[0]
        finally:
            idle.put(pipe)

    with _forked([function] * processes) as started, ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(processes))
        for pipe, process in started.items():
            idle.put(pipe)
            stack.callback(process.kill)  # first, so that no thread is left waiting
        jobs = (threads.submit(call, index) for index in itertools.count())
        waiting = deque(itertools.islice(jobs, AHEAD * processes))
        for job in jobs:
            waiting.append(job)
            yield waiting.popleft().result()
