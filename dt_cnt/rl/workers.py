"""Sharing play among forked processes, one for each of torch's threads.

Threads serve play badly: its products are small, and the emulator holds Python's lock.
"""

import multiprocessing
import signal
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

from dt_cnt.errors import UserError
from dt_cnt.rl.agent import Agent

T = TypeVar("T")


def shares(agent: Agent, games: Sequence[T]) -> list[Sequence[T]]:
    """Deal the games out. They stay together where a fork is not known to be safe."""
    safe = sys.platform == "linux" and agent.device.type == "cpu" and agent.stock
    allowed = safe and not multiprocessing.current_process().daemon
    count = min(torch.get_num_threads(), len(games)) if allowed else 1
    return [games[first::count] for first in range(count)]


def _serve(job: Iterator[object], pipe: Connection, parents: list[Connection]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the parent stops, and ends this process
    for parent in parents:
        parent.close()  # or a killed parent would go unnoticed
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):
        while pipe.recv():
            try:
                answer = next(job)
            except Exception as error:
                answer = error
            pipe.send(answer)


def in_rounds(jobs: Sequence[Iterator[T]]) -> Generator[list[T], None, None]:
    """Yield the next item of each job that has one, until none has. Close it to end them early."""
    if len(jobs) == 1:
        yield from ([item] for item in jobs[0])
        return
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    with ExitStack() as stack:
        for job in jobs:
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                process = context.Process(target=_serve, args=(job, theirs, pipes), daemon=True)
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        while pipes:
            try:
                for pipe in pipes:
                    pipe.send(True)
                answers = {pipe: pipe.recv() for pipe in pipes}
            except (EOFError, ConnectionError):
                raise UserError("A process that plays was killed, perhaps for memory.") from None
            pipes = [pipe for pipe in pipes if not isinstance(answers[pipe], StopIteration)]
            for pipe in pipes:
                if isinstance(answers[pipe], Exception):
                    raise answers[pipe]
            if pipes:
                yield [answers[pipe] for pipe in pipes]
