"""Checking a study, preparing its data, and running it on this machine."""

import copy
import fcntl
import os
import subprocess
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dt_cnt import config, tasks
from dt_cnt.engine import experiment as experiments
from dt_cnt.engine import find_run, life_cycle
from dt_cnt.errors import MissingDataError, UserError
from dt_cnt.progress import Progress, say
from dt_cnt.runs import Run
from dt_cnt.runtime import limits
from dt_cnt.runtime.devices import choose_device
from dt_cnt.studies import results
from dt_cnt.studies.study import Point, Study
from dt_cnt.vision import datasets

POLL_SECONDS = 0.1
Process = subprocess.Popen[bytes]
Experiment = experiments.Experiment[Any]


def _experiment(point: Point) -> Experiment:
    """Resolve a run's settings, and check them against its line in the results file, if any."""
    task = tasks.spec_of(point.task)
    if point.recorded_config is not None:
        # The results file has only the data file's name, so take its path from the study.
        saved = copy.deepcopy(point.recorded_config)
        path = config.merged(point.overlays, saved["settings"].get("preset")).get("data.path")
        path = path if path in (None, "builtin") else str(Path(str(path)).expanduser().resolve())
        saved["settings"]["data"]["path"] = path or saved["settings"]["data"]["path"]
        recorded = find_run.resume(task, Run(point.results), saved, point.overlays, complete=True)
        if not point.run.result.exists():
            return recorded
    return find_run.find(task, [*point.overlays, {"out": str(point.run.folder)}], complete=True)


def _missing_images(checked: list[Experiment]) -> Iterator[str]:
    """Yield a message for each missing image set. RL data is looked for with the settings."""
    waiting = (
        one.settings for one in checked if one.task.schema.family == "vision" and not one.finished
    )
    for settings in {(s.task, s.data.path): s for s in waiting}.values():
        try:
            datasets.require_files(settings)
        except MissingDataError as error:
            yield str(error)


def check(study: Study, here: bool) -> list[Experiment]:
    """Check every run's settings, also against its saved ones. With `here`, check its device.

    All of the missing data is named in one error.
    """
    checked, missing = [], []
    for point in study.points:
        try:
            experiment = _experiment(point)
            life_cycle.check(experiment)
            if here and not experiment.finished:
                choose_device(experiment.settings.train.device)
            checked.append(experiment)
        except MissingDataError as error:
            missing.append(str(error))
        except UserError as error:
            raise UserError(f"In the run {point.name}: {error}") from None
    if missing := list(dict.fromkeys([*missing, *_missing_images(checked)])):
        raise MissingDataError("\n".join(["The study needs data that is missing:", *missing]))
    return checked


def listing(study: Study) -> str:
    lines = [f"{point.state:<12} {point.run.folder}" for point in study.points]
    return "\n".join([*lines, f"{len(lines):,} runs, {len(study.unfinished):,} of them to do."])


def prepare(study: Study, checked: list[Experiment]) -> None:
    """Prepare each data set once, check it against started runs, and record finished runs."""
    say(f"{study.folder}: {len(study.points):,} runs, {len(study.unfinished):,} of them to do.")
    by_data = defaultdict(list)
    for experiment in checked:
        by_data[experiment.task.data_key(experiment.settings)].append(experiment)
    for sharing in by_data.values():
        experiments.load(sharing)
    for experiment in checked:
        if experiment.run.result.exists():
            life_cycle.rename(experiment)
    results.record(study.results, [point.run for point in study.points])


def start(point: Point, environment: dict[str, str]) -> Process | None:
    """Start a run's process. Return None if one from an earlier sweep is still training it.

    The process inherits a lock on its log file, so the lock is held even if the sweep is killed.
    """
    point.run.folder.mkdir(parents=True, exist_ok=True)
    # The run must import this copy of dt_cnt, even if it is a checkout that is not installed.
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    if any(":" in str(device) for device in point.devices):  # the study names a GPU
        environment = {k: v for k, v in environment.items() if k != "CUDA_VISIBLE_DEVICES"}
    group = {"WANDB_RUN_GROUP": point.run.folder.parent.resolve().name}
    environment = group | dict(os.environ) | environment | {"PYTHONPATH": os.pathsep.join(paths)}
    with point.log.open("ab") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return subprocess.Popen(
            point.arguments(), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )


def failure_message(point: Point, code: int) -> str:
    last = point.log.read_text(errors="replace").strip().rpartition("\n")[2]
    cause = f"killed by signal {-code}." if code < 0 else last.removeprefix("dt-cnt: ")
    return f"{point.name} failed: {cause} See {point.log}."


def shares(jobs: int) -> list[dict[str, str]]:
    """Divide the cores, memory and GPUs among the jobs. Return each job's environment variables."""
    threads = max(torch.get_num_threads() // jobs, 1)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    gpus = listed.split(",")[:count] if listed else list(map(str, range(count)))
    return [
        dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        | {limits.JOBS: str(jobs)}
        | ({"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} if gpus else {})
        for job in range(jobs)
    ]


def _stop(processes: list[Process]) -> None:
    """Make each run save a checkpoint and exit. A Ctrl-C has reached them too, so wait first."""
    time.sleep(1)
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(120)


def run_here(study: Study, jobs: int) -> list[str]:
    """Train the unfinished runs, `jobs` at a time. Return a message for each run that failed."""
    waiting, environments, failures = deque(study.unfinished), shares(jobs), []
    running: dict[int, tuple[Point, Process | None]] = {}  # by job slot; None until it starts
    with Progress("Study", len(study.points), "runs", len(study.points) - len(waiting)) as progress:
        try:
            while waiting or running:
                for job in range(jobs):
                    if job not in running and waiting:
                        point = waiting.popleft()
                        running[job] = point, None
                        verb = "Starting" if point.state == "new" else "Resuming"
                        say(f"{verb} {point.name}; its output goes to {point.log.name}.")
                for job, (point, process) in list(running.items()):
                    if process is None:
                        running[job] = point, start(point, environments[job])
                    elif (code := process.poll()) is not None:
                        del running[job]
                        results.record(point.results, [point.run])
                        failures += [failure_message(point, code)] if code else []
                        say(failures[-1] if code else f"Finished {point.name}.")
                        progress.advance()
                time.sleep(POLL_SECONDS)
        except BaseException:
            _stop([process for _, process in running.values() if process])
            say("The same command resumes the study.")
            raise
    return failures


def summary(study: Study, failures: list[str]) -> str:
    if failures:
        return "\n".join([f"{len(failures):,} of {len(study.points):,} runs failed:", *failures])
    return f"All {len(study.points):,} runs have finished. `dt-cnt report` reads {study.results}."
