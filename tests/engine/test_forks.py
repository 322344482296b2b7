import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from dt_cnt.errors import UserError
from dt_cnt.runtime import forks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="work forks on Linux only")


def run(script):
    """The output ends only when every process that shares it has."""
    command = [sys.executable, "-c", f"import signal; from dt_cnt.runtime import forks\n{script}"]
    done = subprocess.run(command, capture_output=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def test_items_come_in_order_from_other_processes():
    with closing(forks.in_order(lambda index: (index**2, os.getpid()), 3)) as items:
        squares, makers = zip(*itertools.islice(items, 50), strict=True)
    assert squares == tuple(index**2 for index in range(50))
    assert len(set(makers) - {os.getpid()}) == 3
    assert not multiprocessing.active_children()


def test_it_closes_while_processes_are_sending_or_at_work():
    script = (
        "for _ in range(50):\n"
        "    items = forks.in_order(lambda i: signal.pause() if i == 1 else bytes(i << 21), 3)\n"
        "    next(items); items.close()\n"
        "print('closed')"
    )
    assert run(script) == (0, b"closed\n", b"")


@pytest.mark.parametrize(
    ("mishap", "expected"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: signal.raise_signal(signal.SIGKILL), UserError)],
)
def test_an_item_that_fails_ends_them_all(mishap, expected):
    with pytest.raises(expected):
        list(forks.in_order(lambda index: mishap() if index == 5 else index, 2))
    assert not multiprocessing.active_children()


def test_no_process_outlives_a_killed_parent():
    script = "for _ in forks.in_order(lambda i: bytes(i << 21), 3): signal.raise_signal(9)"
    assert run(script) == (-signal.SIGKILL, b"", b"")
