"""Sharing play among forked processes, one for each of torch's threads.

Threads serve play badly: its products are small, and the emulator holds Python's lock.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

import torch

from dt_cnt.agent import Agent
from dt_cnt.runtime import forks

T = TypeVar("T")


def shares(agent: Agent, games: Sequence[T]) -> list[Sequence[T]]:
    """Deal the games out. They stay together where a fork is not known to be safe."""
    safe = forks.allowed() and agent.device.type == "cpu" and agent.stock
    count = min(torch.get_num_threads(), len(games)) if safe else 1
    return [games[first::count] for first in range(count)]


def _on_one_thread(job: Iterator[T]) -> Iterator[T]:
    torch.set_num_threads(1)
    yield from job


def in_rounds(jobs: Sequence[Iterator[T]]) -> Generator[list[T], None, None]:
    """Do as `forks.in_rounds` does. A single job stays in this process, with all its threads."""
    if len(jobs) == 1:
        return ([item] for item in jobs[0])
    return forks.in_rounds([_on_one_thread(job) for job in jobs])
