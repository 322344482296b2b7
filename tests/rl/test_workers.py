import itertools
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch

from dt_cnt.agent import load_agent
from dt_cnt.errors import UserError
from dt_cnt.evaluation import rollout, workers
from dt_cnt.evaluation.eval_config import env_overrides, eval_config_for
from dt_cnt.runtime.devices import using_threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="play forks on Linux only")


def test_shared_games_are_the_games_of_one_process(trained):
    agent = load_agent(trained, torch.device("cpu"))
    config = eval_config_for(agent.card, env_overrides("data", max_steps=200))
    alone = rollout.roll_out(agent, config, [3, 4, 5], [40, 2])
    with using_threads(2):
        assert workers.split(agent, [3, 4, 5]) == [[3, 5], [4]]
        assert rollout.roll_out(agent, config, [3, 4, 5], [40, 2]) == alone
    assert len(set(alone[0]["targets"][0]["steps"])) > 1
    assert not multiprocessing.active_children()


def test_jobs_of_unequal_length_run_elsewhere_to_their_ends():
    jobs = [((name, os.getpid()) for name in names) for names in ("abc", "d")]
    rounds = list(workers.in_rounds(jobs))
    assert [[name for name, _ in items] for items in rounds] == [["a", "d"], ["b"], ["c"]]
    assert len({os.getpid(), *(pid for _, pid in rounds[0])}) == 3


@pytest.mark.parametrize(
    ("mishap", "expected"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: signal.raise_signal(signal.SIGKILL), UserError)],
)
def test_a_job_that_fails_ends_them_all(mishap, expected):
    with pytest.raises(expected):
        list(workers.in_rounds([itertools.count(), iter(mishap, None)]))
    assert not multiprocessing.active_children()


def test_workers_do_not_outlive_a_killed_parent():
    script = (
        "import itertools, signal; from dt_cnt.evaluation.workers import in_rounds\n"
        "for items in in_rounds([itertools.count(), itertools.count()]):\n"
        "    print(items, flush=True); signal.raise_signal(signal.SIGKILL)"
    )
    # The output ends only when every process that shares it has.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGKILL, b"[0, 0]\n", b"")
