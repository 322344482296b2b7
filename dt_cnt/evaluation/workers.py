"""Rollouts in forked processes. Threads help little, because the emulator holds Python's GIL."""

from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

import torch

from dt_cnt.agent import Agent
from dt_cnt.runtime import forks

T = TypeVar("T")


def split(agent: Agent, episodes: Sequence[T]) -> list[Sequence[T]]:
    """Make a batch of episodes for each of torch's threads, or just one if forking is unsafe."""
    safe = forks.allowed() and agent.device.type == "cpu" and agent.built_in
    count = min(torch.get_num_threads(), len(episodes)) if safe else 1
    return [episodes[first::count] for first in range(count)]


def _on_one_thread(job: Iterator[T]) -> Iterator[T]:
    torch.set_num_threads(1)
    yield from job


def in_rounds(jobs: Sequence[Iterator[T]]) -> Generator[list[T], None, None]:
    """Run each job in a process, and yield the next item of each. A single job is not forked."""
    if len(jobs) == 1:
        return ([item] for item in jobs[0])
    return forks.in_rounds([_on_one_thread(job) for job in jobs])
